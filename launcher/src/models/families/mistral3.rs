//! Mistral 3, whose language model is a Mistral or a Ministral 3.

use crynux_protocol::description::{Attention, Description};
use serde_json::json;

use super::common::describe_text_config;
use super::registry::{Family, FamilyCompat};
use super::{llama_like, mistral, tensor_names};
use crate::models::fields::{Fields, Unsupported};
use crate::models::{rope, vision};

pub const MISTRAL3: Family = Family {
    model_type: "mistral3",
    architectures: ["Mistral3ForConditionalGeneration", "Mistral3Model"],
    describe: |config| {
        let model = describe_text_config(config, true, describe_text)?;
        Ok(Description { vision: Some(vision::mistral3(config, &model)?), ..model })
    },
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

pub const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    architectures: ["Ministral3ForCausalLM", "Ministral3Model"],
    describe: describe_ministral3,
    ..mistral::MISTRAL
};

fn describe_text(text: Fields) -> Result<Description, Unsupported> {
    match text.text("model_type", Some("mistral"))? {
        "mistral" => (mistral::MISTRAL.describe)(text),
        "ministral3" => describe_ministral3(text),
        _ => Err(text.unsupported("model_type", "it must be mistral or ministral3")),
    }
}

fn describe_ministral3(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 131_072, "intermediate_size": 14_336, "num_hidden_layers": 34,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    }));
    let yarn = json!({
        "type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
        "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
    });
    rope::set_default(&mut filled, yarn);
    let config = Fields(&filled);
    let options = Attention { query_scaling: rope::query_scaling(config)?, ..Attention::default() };
    llama_like::with_uniform_window(config, llama_like::describe(config, options)?)
}
