//! Llama.

use crynux_protocol::description::Description;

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
    let mut model = llama_like::describe(config, llama_like::attention_biases(config)?)?;
    require_divisible_heads(&model)?;
    let has_bias = config.flag("mlp_bias", false)?;
    llama_like::dense_mlps(&mut model).for_each(|mlp| mlp.has_bias = has_bias);
    Ok(model)
}
