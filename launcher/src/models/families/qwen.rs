//! Qwen2 and Qwen3.

use crynux_protocol::description::{Attention, Description};
use serde_json::json;

use super::common::layer_types;
use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, MAX_POSITIONS, Unsupported};

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    architectures: ["Qwen2ForCausalLM", "Qwen2Model"],
    describe: describe_qwen2,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    architectures: ["Qwen3ForCausalLM", "Qwen3Model"],
    describe: describe_qwen3,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

fn describe_common(config: Fields, options: Attention) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    }));
    with_windows(config, llama_like::describe(Fields(&filled), options)?)
}

fn describe_qwen2(config: Fields) -> Result<Description, Unsupported> {
    describe_common(config, Attention { has_qkv_bias: true, ..Attention::default() })
}

fn describe_qwen3(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({"head_dim": 128}));
    describe_common(Fields(&filled), llama_like::normed_attention(config)?)
}

/// `layer_types` says which layers have a sliding window. Without it, those from
/// `max_window_layers` on do.
fn with_windows(config: Fields, mut model: Description) -> Result<Description, Unsupported> {
    let enabled = config.flag("use_sliding_window", false)?;
    let window =
        if enabled { config.nullable_size("sliding_window", 4096, MAX_POSITIONS)? } else { None };
    let first = config.integer("max_window_layers", 28)?.max(0) as usize;
    let is_sliding = match config.get("layer_types") {
        None => (0..model.layers.len()).map(|layer| layer >= first && window.is_some()).collect(),
        Some(_) => layer_types(config, model.layers.len(), "sliding_attention", 1)?,
    };
    if window.is_none() && is_sliding.contains(&true) {
        let why = "sliding attention needs `use_sliding_window` and `sliding_window`";
        return Err(config.unsupported("layer_types", why));
    }
    if let Some(window) = window {
        llama_like::set_windows(&mut model, window, &is_sliding);
    }
    Ok(model)
}
