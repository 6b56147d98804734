use crynux_protocol::description::{Biases, Description};

use super::family::{Family, forbid_windows, require_whole_heads};
use super::names;
use super::rotary::{self, Defaults};
use crate::models::fields::{Fields, Unsupported};

pub const LLAMA: Family = Family {
    model_type: "llama",
    architectures: ["LlamaForCausalLM", "LlamaModel"],
    describe,
    names: names::LLAMA,
};

const DEFAULTS: Defaults = Defaults {
    vocab: 32_000,
    intermediate: 11_008,
    max_positions: 2048,
    kv_heads: None,
    head_dim: None,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    forbid_windows(config)?;
    let model = rotary::describe(config, &DEFAULTS)?;
    require_whole_heads(model.hidden, model.heads)?;
    let mlp = config.flag("mlp_bias", false)?;
    Ok(Description { biases: Biases { mlp, ..rotary::attention_biases(config)? }, ..model })
}
