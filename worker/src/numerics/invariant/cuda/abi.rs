//! The types that the kernels take. Their CUDA definitions document the fields, and are checked
//! against these whenever they are compiled.

use crate::collective::Put;
use crate::kernels::{kernel_enum, kernel_struct};
use crate::sys::kernel::Address;

kernel_struct! {
    #[derive(Default)]
    pub struct Sequence {
        pub pages: Address,
        pub window_pages: Address,
        pub state: Address,
        pub seen: Address,
        pub constrained_tokens: Address,
        pub mask: Address,
        pub counts: Address,
        pub biases: Address,
        pub seed: u64,
        pub position: i32,
        pub first: i32,
        pub last: i32,
        pub is_padding: i32,
        pub index: i32,
        pub input_token: i32,
        pub pad_token: i32,
        pub eos_count: i32,
        pub forced_count: i32,
        pub banned_count: i32,
        pub bias_count: i32,
        pub holds_logits: i32,
        pub is_trial: i32,
        pub has_drafts: i32,
        pub draws: i32,
        pub top_k: i32,
        pub penalty: f32,
        pub presence_penalty: f32,
        pub frequency_penalty: f32,
        pub temperature: f32,
        pub top_p: f32,
        pub min_p: f32,
        pub typical_p: f32,
        pub recurrent_state: Address,
        pub state_updates: Address,
        pub mrope_positions: Address,
        pub rope_position: i32,
        pub uses_long_rope: i32,
    }
}

kernel_struct! {
    pub struct Batch {
        pub sequences: Address,
        pub prompt: Address,
        pub last_visible: Address,
    }
}

kernel_struct! {
    pub struct HeadLayout {
        pub sinks: Address,
        pub page_offset: i32,
        pub count: i32,
        pub kv_count: i32,
        pub group_offset: i32,
        pub window: i32,
        pub has_window_pages: i32,
        pub scale: f32,
    }
}

kernel_struct! {
    pub struct LinearHeadLayout {
        pub layer: i32,
        pub layers: i32,
        pub state_size: i32,
        pub update_size: i32,
        pub key_count: i32,
        pub value_count: i32,
        pub group_offset: i32,
    }
}

kernel_struct! {
    pub struct Routes {
        pub logits: Address,
        pub choice_bias: Address,
        pub expert_scales: Address,
        pub experts: Address,
        pub weights: Address,
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct ExpertPlaces {
        pub places: Address,
        pub staging: Address,
        pub residents: i32,
    }
}

kernel_struct! {
    pub struct ExpertOperands {
        pub input: Address,
        pub matrices: Address,
        pub places: ExpertPlaces,
        pub rows: i32,
        pub depth: i32,
        pub picks_per_input: i32,
        pub knows_routes: i32,
    }
}

kernel_struct! {
    pub struct PackedMatrix {
        pub bytes: Address,
        pub factors: Address,
        pub halves: i32,
        pub half_rows: i32,
        pub depth: i32,
    }
}

kernel_struct! {
    pub struct EpilogueArgs {
        pub bias: Address,
        pub residual: Address,
        pub result: Address,
        pub outputs: i32,
        pub width: i32,
        pub kind: EpilogueKind,
        pub bias_stride: i32,
        pub put: Put,
    }
}

kernel_struct! {
    pub struct Schedule {
        pub block_outputs: i32,
        pub tile_outputs: i32,
        pub stages: i32,
        pub held_tiles: i32,
    }
}

kernel_struct! {
    pub struct NormArgs {
        pub scale: Address,
        pub bias: Address,
        pub factor: Address,
        pub result: Address,
        pub epsilon: f32,
    }
}

kernel_struct! {
    pub struct RopeArgs {
        pub query_scale: Address,
        pub key_scale: Address,
        pub frequencies: Address,
        pub bias: Address,
        pub mscale: f32,
        pub epsilon: f32,
        pub max_frequency: f32,
    }
}

kernel_enum! {
    pub enum EpilogueKind {
        Identity => IDENTITY,
        Activate => ACTIVATE,
        AddResidual => ADD_RESIDUAL,
        Logits => LOGITS,
    }
}
