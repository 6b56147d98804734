//! Mixtral and Qwen3-MoE, and the keys that all mixtures of experts share.

use crynux_protocol::description::{Attention, Description, Experts, FeedForward, Mlp, Router};
use serde_json::json;

use super::common::activation;
use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, MAX_EXPERTS, MAX_INTERMEDIATE, MAX_LAYERS, Unsupported};

pub const MIXTRAL: Family = Family {
    model_type: "mixtral",
    architectures: ["MixtralForCausalLM", "MixtralModel"],
    describe: describe_mixtral,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

pub const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architectures: ["Qwen3MoeForCausalLM", "Qwen3MoeModel"],
    describe: describe_qwen3_moe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

fn describe_mixtral(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "vocab_size": 32_000, "intermediate_size": 14_336, "num_key_value_heads": 8,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    }));
    let config = Fields(&filled);
    let model = llama_like::describe(config, Attention::default())?;
    let model = llama_like::with_uniform_window(config, model)?;
    let mut experts = read(config, 8, 2, mlp(config, "intermediate_size", 0)?)?;
    experts.router.has_wide_weights = true;
    Ok(with_experts(model, experts, |_| true))
}

fn describe_qwen3_moe(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    }));
    if !config.flag("use_sliding_window", false)? {
        filled.remove("sliding_window");
    }
    let config = Fields(&filled);
    let model = llama_like::describe(config, llama_like::normed_attention(config)?)?;
    let model = llama_like::with_uniform_window(config, model)?;
    let mut experts = read(config, 128, 8, mlp(config, "moe_intermediate_size", 768)?)?;
    experts.router.renormalizes = config.flag("norm_topk_prob", false)?;
    with_sparse_step(config, model, experts)
}

/// Qwen's choice of the layers that have experts.
pub fn with_sparse_step(
    config: Fields,
    model: Description,
    experts: Experts,
) -> Result<Description, Unsupported> {
    let dense = config.list::<usize>("mlp_only_layers", "layer numbers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step", 1, MAX_LAYERS)?;
    Ok(with_experts(model, experts, |layer| !dense.contains(&layer) && (layer + 1) % step == 0))
}

/// A gated MLP whose intermediate size is at `key`.
pub fn mlp(config: Fields, key: &str, default: usize) -> Result<Mlp, Unsupported> {
    let intermediate = config.size(key, default, MAX_INTERMEDIATE)?;
    Ok(Mlp::gated(intermediate, activation(config, "hidden_act", "silu")?))
}

/// `count` and `active` are the family's defaults.
pub fn read(config: Fields, count: usize, active: usize, mlp: Mlp) -> Result<Experts, Unsupported> {
    let key = if config.has("num_experts") { "num_experts" } else { "num_local_experts" };
    read_keys(config, (key, count), ("num_experts_per_tok", active), mlp)
}

/// `count` and `active` are each a key and its default.
pub fn read_keys(
    config: Fields,
    count: (&str, usize),
    active: (&str, usize),
    mlp: Mlp,
) -> Result<Experts, Unsupported> {
    config.forbid(&["experts_implementation"], "only transformers' default is implemented")?;
    let count = config.size(count.0, count.1, MAX_EXPERTS)?;
    let active = config.size(active.0, active.1, count)?;
    Ok(Experts { count, active, mlp, router: Router::SOFTMAX, shared: None, is_interleaved: false })
}

pub fn with_experts(
    mut model: Description,
    experts: Experts,
    is_sparse: impl Fn(usize) -> bool,
) -> Description {
    for (_, layer) in model.layers.iter_mut().enumerate().filter(|&(index, _)| is_sparse(index)) {
        layer.feed_forward = FeedForward::Experts(experts);
    }
    model
}
