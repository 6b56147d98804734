use crynux_protocol::description::Description;

use super::family::Family;
use super::names;
use super::rotary::{self, Defaults};
use crate::models::fields::{Fields, Unsupported};

pub const MISTRAL: Family = Family {
    model_type: "mistral",
    architectures: ["MistralForCausalLM", "MistralModel"],
    describe,
    names: names::LLAMA,
};

const DEFAULTS: Defaults = Defaults {
    vocab: 32_000,
    intermediate: 14_336,
    max_positions: 131_072,
    kv_heads: Some(8),
    head_dim: None,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    if config.has("layer_types") {
        return Err(config.refuse("layer_types", "it makes this a ministral model"));
    }
    let mut model = rotary::describe(config, &DEFAULTS)?;
    let window = rotary::sliding_window(config)?;
    for layer in &mut model.layers {
        layer.window = window;
    }
    Ok(model)
}
