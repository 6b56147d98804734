//! Mistral.

use crynux_protocol::description::{Attention, Description};
use serde_json::json;

use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, Unsupported};

pub const MISTRAL: Family = Family {
    model_type: "mistral",
    architectures: ["MistralForCausalLM", "MistralModel"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    if config.has("layer_types") {
        return Err(config.unsupported("layer_types", "it makes this a ministral model"));
    }
    let filled = config.with_defaults(json!({
        "intermediate_size": 14_336, "num_key_value_heads": 8,
        "max_position_embeddings": 131_072, "sliding_window": 4096,
    }));
    let config = Fields(&filled);
    llama_like::with_uniform_window(config, llama_like::describe(config, Attention::default())?)
}
