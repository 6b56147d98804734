use crynux_protocol::description::{Biases, Description};

use super::registry::{Family, Quirks, forbid_windows, require_whole_heads};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, Unsupported};

pub const LLAMA: Family = Family {
    model_type: "llama",
    architectures: ["LlamaForCausalLM", "LlamaModel"],
    describe,
    names: tensor_names::LLAMA,
    quirks: Quirks::NONE,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    forbid_windows(config)?;
    let model = llama_like::describe(config)?;
    require_whole_heads(model.hidden, model.heads)?;
    let mlp = config.flag("mlp_bias", false)?;
    Ok(Description { biases: Biases { mlp, ..llama_like::attention_biases(config)? }, ..model })
}
