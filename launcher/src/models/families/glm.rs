//! GLM-4.5 and its successors with the same decoder. The prediction layer that their checkpoints
//! store after the last one is not read.

use crynux_protocol::description::{
    Attention, Description, ExpertGroups, Experts, Join, Mlp, Router, Scores, SharedExpert,
};
use serde_json::json;

use super::common::forbid_sliding_window;
use super::registry::{Family, FamilyCompat};
use super::{llama_like, moe, tensor_names};
use crate::models::fields::{Fields, MAX_EXPERTS, MAX_INTERMEDIATE, Unsupported};

pub const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    architectures: ["Glm4MoeForCausalLM", "Glm4MoeModel"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    forbid_sliding_window(config)?;
    let filled = config.with_defaults(json!({
        "vocab_size": 151_552, "intermediate_size": 10_944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
    }));
    let options = Attention {
        has_qkv_bias: config.flag("attention_bias", false)?,
        has_qk_norm: config.flag("use_qk_norm", false)?,
        ..Attention::default()
    };
    let model = llama_like::describe_partial_rotary(Fields(&filled), options)?;

    let mlp = moe::mlp(config, "moe_intermediate_size", 1408)?;
    let count =
        if config.has("num_local_experts") { "num_local_experts" } else { "n_routed_experts" };
    let mut experts = moe::read_keys(config, (count, 128), ("num_experts_per_tok", 8), mlp)?;
    let shared = config.size("n_shared_experts", 1, MAX_INTERMEDIATE / mlp.intermediate)?;
    let mlp = Mlp { intermediate: shared * mlp.intermediate, ..mlp };
    experts.shared = Some(SharedExpert { mlp, join: Join::Added });
    experts.router = Router {
        scores: Scores::Sigmoid,
        has_wide_logits: true,
        has_choice_bias: true,
        groups: groups(config, &experts)?,
        renormalizes: config.flag("norm_topk_prob", true)?,
        factor: config.positive("routed_scaling_factor", Some(1.0))?,
        has_wide_weights: true,
        ..Router::SOFTMAX
    };
    let dense_layers = config.integer("first_k_dense_replace", 1)?;
    Ok(moe::with_experts(model, experts, |layer| layer as i64 >= dense_layers))
}

/// `None` if a token may pick from every group.
fn groups(config: Fields, experts: &Experts) -> Result<Option<ExpertGroups>, Unsupported> {
    let count = config.size("n_group", 1, MAX_EXPERTS)?;
    let size = experts.count / count;
    if size < 2 || size * count != experts.count {
        let why = format!("the {} experts must form equal groups of 2 or more", experts.count);
        return Err(config.unsupported("n_group", why));
    }
    let active = config.size("topk_group", 1, count)?;
    if active * size < experts.active {
        let why = format!("these groups must hold the {} experts of a token", experts.active);
        return Err(config.unsupported("topk_group", why));
    }
    Ok((active < count).then_some(ExpertGroups { count, active }))
}
