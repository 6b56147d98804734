use crynux_protocol::description::{Biases, Description};

use super::family::Family;
use super::names;
use super::rotary::{self, Defaults};
use crate::models::fields::{Fields, Unsupported};

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    architectures: ["Qwen2ForCausalLM", "Qwen2Model"],
    describe: describe_qwen2,
    names: names::LLAMA,
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    architectures: ["Qwen3ForCausalLM", "Qwen3Model"],
    describe: describe_qwen3,
    names: names::LLAMA,
};

const DEFAULTS: Defaults = Defaults {
    vocab: 151_936,
    intermediate: 22_016,
    max_positions: 32_768,
    kv_heads: Some(32),
    head_dim: None,
};

fn describe_qwen2(config: Fields) -> Result<Description, Unsupported> {
    let biases = Biases { qkv: true, ..Biases::default() };
    with_windows(config, Description { biases, ..rotary::describe(config, &DEFAULTS)? })
}

fn describe_qwen3(config: Fields) -> Result<Description, Unsupported> {
    let model = rotary::describe(config, &Defaults { head_dim: Some(128), ..DEFAULTS })?;
    let biases = rotary::attention_biases(config)?;
    with_windows(config, Description { biases, qk_norm: true, ..model })
}

/// `layer_types` says which layers slide. Without it, those from `max_window_layers` on do.
fn with_windows(config: Fields, mut model: Description) -> Result<Description, Unsupported> {
    let enabled = config.flag("use_sliding_window", false)?;
    let window = if enabled { rotary::sliding_window(config)? } else { None };
    let Some(types) = config.get("layer_types") else {
        let first = config.integer("max_window_layers", 28)?.max(0) as usize;
        for layer in model.layers.iter_mut().skip(first) {
            layer.window = window;
        }
        return Ok(model);
    };

    let refuse = |why: &str| config.refuse("layer_types", why);
    let types = types.as_array().filter(|types| types.len() == model.layers.len());
    let types = types.ok_or_else(|| refuse("it must list one type for each layer"))?;
    for (layer, kind) in model.layers.iter_mut().zip(types) {
        layer.window = match kind.as_str() {
            Some("full_attention") => None,
            Some("sliding_attention") if window.is_some() => window,
            Some("sliding_attention") => {
                return Err(refuse("sliding needs `use_sliding_window` and `sliding_window`"));
            }
            _ => return Err(refuse("the types are full_attention and sliding_attention")),
        };
    }
    Ok(model)
}
