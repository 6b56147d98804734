//! Phi-3.

use crynux_protocol::description::{Attention, Description, Layout, RopeScaling};
use serde_json::json;

use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, MAX_POSITIONS, Unsupported};

pub const PHI3: Family = Family {
    model_type: "phi3",
    architectures: ["Phi3ForCausalLM", "Phi3Model"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat { ignores_remote_code: true, ..FamilyCompat::NONE },
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    // Early checkpoints call LongRoPE `su` or `yarn`.
    for key in ["rope_scaling", "rope_parameters"] {
        let rope = filled.get_mut(key).and_then(|rope| rope.as_object_mut());
        for kind in rope.into_iter().flat_map(|rope| rope.values_mut()) {
            if kind == "su" || kind == "yarn" {
                *kind = "longrope".into();
            }
        }
    }
    let config = Fields(&filled);
    let model = llama_like::describe_partial_rotary(config, Attention::default())?;
    let model = llama_like::with_uniform_window(config, model)?;
    // Whatever the RoPE type, transformers drops its KV cache when generation passes this length.
    let original = config.size("original_max_position_embeddings", 0, MAX_POSITIONS)?;
    let max_positions = match model.ropes[0].scaling {
        RopeScaling::Long { .. } => model.max_positions,
        _ => model.max_positions.min(original),
    };
    Ok(Description { layout: Layout::Joined, max_positions, ..model })
}
