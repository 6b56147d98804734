//! The types that the kernels take. Their CUDA definitions document the fields, and are checked
//! against these whenever they are compiled.

use crate::kernels::{kernel_enum, kernel_struct};
use crate::sys::kernel::Address;

kernel_struct! {
    pub struct Sequence {
        pub pages: Address,
        pub state: Address,
        pub seen: Address,
        pub restricted: Address,
        pub seed: u64,
        pub position: i32,
        pub index: i32,
        pub fed: i32,
        pub pad_token: i32,
        pub end_count: i32,
        pub forced_count: i32,
        pub banned_count: i32,
        pub draws: i32,
        pub top_k: i32,
        pub penalty: f32,
        pub temperature: f32,
        pub top_p: f32,
        pub min_p: f32,
        pub typical_p: f32,
        pub memory: Address,
        pub placement: Address,
        pub step_place: i32,
        pub uses_long_rope: i32,
    }
}

kernel_struct! {
    pub struct Batch {
        pub sequences: Address,
        pub prompt: Address,
    }
}

kernel_struct! {
    pub struct Heads {
        pub layer: i32,
        pub count: i32,
        pub kv_count: i32,
        pub phase: i32,
        pub window: i32,
        pub scale: f32,
    }
}

kernel_struct! {
    pub struct LinearHeads {
        pub offset: i32,
        pub key_count: i32,
        pub value_count: i32,
        pub phase: i32,
    }
}

kernel_struct! {
    pub struct Operands {
        pub input: Address,
        pub matrices: Address,
        pub rows: i32,
        pub depth: i32,
        pub picks_per_input: i32,
    }
}

kernel_struct! {
    pub struct Epilogue {
        pub bias: Address,
        pub residual: Address,
        pub result: Address,
        pub outputs: i32,
        pub width: i32,
        pub then: Then,
    }
}

kernel_enum! {
    pub enum Then {
        Keep => KEEP,
        Activate => ACTIVATE,
        AddToResidual => ADD_TO_RESIDUAL,
        Logits => LOGITS,
    }
}
