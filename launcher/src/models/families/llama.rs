//! Llama.

use crynux_protocol::description::{Biases, Description};

use super::common::{forbid_sliding_window, require_divisible_heads};
use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, Unsupported};

pub const LLAMA: Family = Family {
    model_type: "llama",
    architectures: ["LlamaForCausalLM", "LlamaModel"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    forbid_sliding_window(config)?;
    let model = llama_like::describe(config)?;
    require_divisible_heads(model.hidden, model.heads)?;
    let mlp = config.flag("mlp_bias", false)?;
    Ok(Description { biases: Biases { mlp, ..llama_like::attention_biases(config)? }, ..model })
}
