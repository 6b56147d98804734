//! The keys of `config.json` that each of llama.cpp's architectures has to itself.

use serde_json::{Value, json};

use super::config::{Settings, merged};
use super::error::Problem;
use super::rope;
use crate::models::fields::{
    MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS,
};

const WINDOW: &str = "attention.sliding_window";
const PATTERN: &str = "attention.sliding_window_pattern";
const EXPERT_SIZE: &str = "expert_feed_forward_length";
const SIGMOID: i64 = 2;

/// Adds a family's own keys to those that all have.
type Extras = fn(Settings) -> Result<Value, Problem>;

/// llama.cpp's name for each architecture, and the `model_type` that it runs as. On text alone, a
/// vision model's three positions are equal, so its M-RoPE is plain RoPE.
pub const ARCHITECTURES: [(&str, &str, Extras); 17] = [
    ("llama", "llama", llama),
    ("mistral3", "ministral3", mistral3),
    ("qwen2", "qwen2", |_| Ok(json!({}))),
    ("qwen2vl", "qwen2", |_| Ok(json!({}))),
    ("qwen3", "qwen3", |_| Ok(json!({}))),
    ("qwen3vl", "qwen3", |_| Ok(json!({}))),
    ("qwen3moe", "qwen3_moe", qwen_experts),
    ("qwen3vlmoe", "qwen3_moe", qwen_experts),
    ("qwen3next", "qwen3_next", qwen3_5_moe),
    ("qwen35", "qwen3_5_text", qwen3_5),
    ("qwen35moe", "qwen3_5_moe_text", qwen3_5_moe),
    ("gemma3", "gemma3_text", gemma3),
    ("gemma4", "gemma4_text", gemma4),
    ("glm4moe", "glm4_moe", glm4_moe),
    ("gpt-oss", "gpt_oss", gpt_oss),
    ("phi3", "phi3", phi3),
    ("gpt2", "gpt2", gpt2),
];

fn experts(file: Settings) -> Result<Value, Problem> {
    let count = file.size("expert_count", MAX_EXPERTS)?;
    let active = file.size("expert_used_count", count)?;
    Ok(json!({"num_local_experts": count, "num_experts_per_tok": active}))
}

/// Also Mistral, whose sliding window the file does not record, and Mixtral.
fn llama(file: Settings) -> Result<Value, Problem> {
    Ok(if file.optional_size("expert_count", MAX_EXPERTS)?.is_some() {
        merged([json!({"model_type": "mixtral"}), experts(file)?]).into()
    } else if file.hidden()?.is_multiple_of(file.heads()?) {
        json!({"mlp_bias": file.parts.has("blk.0.ffn_down.bias")})
    } else {
        json!({"model_type": "mistral"})
    })
}

/// Mistral Small has this architecture too, but does not scale its queries.
fn mistral3(file: Settings) -> Result<Value, Problem> {
    Ok(match file.optional_number(rope::QUERY_SCALE)? {
        Some(_) => json!({}),
        None => json!({"model_type": "mistral"}),
    })
}

fn qwen_experts(file: Settings) -> Result<Value, Problem> {
    let size = file.size(EXPERT_SIZE, MAX_INTERMEDIATE)?;
    let own = json!({"moe_intermediate_size": size, "norm_topk_prob": true});
    Ok(merged([experts(file)?, own]).into())
}

fn qwen3_5(file: Settings) -> Result<Value, Problem> {
    let value_heads = file.size("ssm.time_step_rank", MAX_HEADS)?;
    Ok(json!({
        "layer_types": file.layer_types("attention.recurrent_layers", "linear_attention")?,
        "full_attention_interval": file.optional_size("full_attention_interval", MAX_LAYERS)?,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel", MAX_HEAD_DIM)?,
        "linear_num_key_heads": file.size("ssm.group_count", MAX_HEADS)?,
        "linear_key_head_dim": file.size("ssm.state_size", MAX_HEAD_DIM)?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size("ssm.inner_size", MAX_INTERMEDIATE)? / value_heads,
    }))
}

fn qwen3_5_moe(file: Settings) -> Result<Value, Problem> {
    let size = file.size("expert_shared_feed_forward_length", MAX_INTERMEDIATE)?;
    let shared = json!({"shared_expert_intermediate_size": size});
    Ok(merged([qwen3_5(file)?, qwen_experts(file)?, shared]).into())
}

fn gemma3(file: Settings) -> Result<Value, Problem> {
    let window = file.optional_size(WINDOW, MAX_POSITIONS)?;
    let pattern = match file.get(PATTERN) {
        _ if window.is_none() => json!({"sliding_window_pattern": 1}),
        Some(Value::Array(_)) => {
            json!({"layer_types": file.layer_types(PATTERN, "sliding_attention")?})
        }
        _ => json!({"sliding_window_pattern": file.optional_size(PATTERN, MAX_LAYERS)?}),
    };
    // The file does not record the scale of the scores. Only the 27B model, which llama.cpp also
    // knows by its layers, has another than the usual one.
    let scalar =
        if file.layers()? == 62 { file.hidden()? / file.heads()? } else { file.head_dim()? };
    let own = json!({
        "sliding_window": window.unwrap_or(file.context()?),
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": file.optional_number("rope.freq_base_swa")?,
        "final_logit_softcapping": file.optional_number("final_logit_softcapping")?,
    });
    Ok(merged([pattern, own]).into())
}

fn gemma4(file: Settings) -> Result<Value, Problem> {
    let types = file.layer_types(PATTERN, "sliding_attention")?;
    let first_of = |wanted: &str| types.as_array()?.iter().position(|it| it == wanted);
    let [sliding, full] =
        ["sliding_attention", "full_attention"].map(|it| first_of(it).unwrap_or(0));
    let kv_heads = |layer| file.size_in(layer, "attention.head_count_kv", MAX_HEADS);
    let has = |name: &str| file.parts.has(&format!("blk.{full}.{name}.weight"));
    let experts = file.optional_size("expert_count", MAX_EXPERTS)?;
    let window_theta = file.optional_number("rope.freq_base_swa")?.unwrap_or(rope::DEFAULT_THETA);
    Ok(json!({
        "layer_types": types,
        "sliding_window": file.size(WINDOW, MAX_POSITIONS)?,
        "head_dim": file.size("attention.key_length_swa", MAX_HEAD_DIM)?,
        "global_head_dim": file.head_dim()?,
        "num_key_value_heads": kv_heads(sliding)?,
        "num_global_key_value_heads": kv_heads(full)?,
        "attention_k_eq_v": has("attn_k") && !has("attn_v"),
        "num_kv_shared_layers": file.optional_size("attention.shared_kv_layers", MAX_LAYERS)?,
        "hidden_size_per_layer_input":
            file.optional_size("embedding_length_per_layer_input", MAX_HIDDEN)?.unwrap_or(0),
        "enable_moe_block": has("ffn_gate_inp"),
        "num_experts": experts,
        "top_k_experts": file.optional_size("expert_used_count", MAX_EXPERTS)?,
        "moe_intermediate_size": file.optional_size(EXPERT_SIZE, MAX_INTERMEDIATE)?,
        "final_logit_softcapping": file.optional_number("final_logit_softcapping")?,
        "rope_theta": null, "partial_rotary_factor": null, "rope_scaling": null,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
            "full_attention": rope::proportional(file)?,
        },
    }))
}

fn glm4_moe(file: Settings) -> Result<Value, Problem> {
    let (fields, scores) = (file.fields(), file.key("expert_gating_func"));
    if ![0, SIGMOID].contains(&fields.integer(&scores, SIGMOID)?) {
        return Err(fields.unsupported(&scores, "this router's scores are sigmoids, or 2").into());
    }
    let count = file.size("expert_count", MAX_EXPERTS)?;
    let has = |name: &str| file.parts.has(&format!("blk.0.{name}"));
    Ok(json!({
        "n_routed_experts": count,
        "num_experts_per_tok": file.size("expert_used_count", count)?,
        "moe_intermediate_size": file.size(EXPERT_SIZE, MAX_INTERMEDIATE)?,
        "n_shared_experts": file.size("expert_shared_count", MAX_EXPERTS)?,
        "n_group": file.optional_size("expert_group_count", count)?,
        "topk_group": file.optional_size("expert_group_used_count", count)?,
        "first_k_dense_replace":
            file.optional_size("leading_dense_block_count", MAX_LAYERS)?.unwrap_or(0),
        "routed_scaling_factor": file.optional_number("expert_weights_scale")?,
        "norm_topk_prob": fields.flag(&file.key("expert_weights_norm"), false)?,
        "attention_bias": has("attn_q.bias") || has("attn_qkv.bias"),
        "use_qk_norm": has("attn_q_norm.weight"),
    }))
}

fn gpt_oss(file: Settings) -> Result<Value, Problem> {
    let own = json!({
        "intermediate_size": file.size(EXPERT_SIZE, MAX_INTERMEDIATE)?,
        "sliding_window": file.size(WINDOW, MAX_POSITIONS)?,
        "layer_types": match file.get(PATTERN) {
            Some(period) if period == 2 => Value::Null,
            _ => file.layer_types(PATTERN, "sliding_attention")?,
        },
    });
    Ok(merged([experts(file)?, own]).into())
}

fn phi3(file: Settings) -> Result<Value, Problem> {
    Ok(json!({
        "sliding_window": file.optional_size(WINDOW, MAX_POSITIONS)?,
        "original_max_position_embeddings": rope::original_context(file)?,
    }))
}

fn gpt2(file: Settings) -> Result<Value, Problem> {
    Ok(json!({
        "n_inner": file.size("feed_forward_length", MAX_INTERMEDIATE)?,
        "layer_norm_epsilon": file.optional_number("attention.layer_norm_epsilon")?,
    }))
}
