//! gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks.

use crynux_protocol::description::{
    Activation, Attention, Description, Experts, Mlp, Norm, NormKind, Router, Scores,
};
use serde_json::json;

use super::common::layer_types;
use super::registry::{Family, FamilyCompat};
use super::{llama_like, moe, tensor_names};
use crate::models::fields::{Fields, MAX_INTERMEDIATE, MAX_POSITIONS, Unsupported};
use crate::models::rope;

const ALPHA: f64 = 1.702;
const LIMIT: f64 = 7.0;

pub const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    architectures: ["GptOssForCausalLM", "GptOssModel"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat { attention: "eager", ..FamilyCompat::NONE },
};

fn describe(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": true,
    }));
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "truncate": false,
        "original_max_position_embeddings": 4096,
    });
    rope::set_default(&mut filled, yarn);
    let config = Fields(&filled);
    let options = Attention { has_sinks: true, ..llama_like::attention_biases(config)? };
    let mut model = llama_like::describe(config, options)?;
    let window = config.size("sliding_window", 128, MAX_POSITIONS)?;
    let is_sliding = layer_types(config, model.layers.len(), "sliding_attention", 2)?;
    llama_like::set_windows(&mut model, window, &is_sliding);

    let activation = Activation::ClampedSwiglu {
        alpha: config.positive("swiglu_alpha", Some(ALPHA))?,
        limit: config.positive("swiglu_limit", Some(LIMIT))?,
    };
    let intermediate = config.size("intermediate_size", 2880, MAX_INTERMEDIATE)?;
    let mlp = Mlp { has_bias: true, ..Mlp::gated(intermediate, activation) };
    let scores = Scores::SoftmaxOfPicks;
    let router = Router { scores, has_bias: true, renormalizes: false, ..Router::SOFTMAX };
    let experts = Experts { router, is_interleaved: true, ..moe::read(config, 128, 4, mlp)? };
    Ok(Description {
        norm: Norm { kind: NormKind::RmsWide, ..model.norm },
        keeps_norms_from_float16: true,
        has_tp_plan: false,
        needs_transformers_5_19: activation
            != Activation::ClampedSwiglu { alpha: ALPHA, limit: LIMIT },
        ..moe::with_experts(model, experts, |_| true)
    })
}
