//! Qwen3-Next and Qwen3.5, in which most layers have linear attention.

use crynux_protocol::description::{
    Attention, Description, Experts, Join, LinearAttention, Mixer, Norm, NormKind, SharedExpert,
};
use serde_json::json;

use super::common::layer_types;
use super::registry::{Family, FamilyCompat};
use super::vision_language::with_qwen3_tower;
use super::{llama_like, moe, tensor_names};
use crate::models::fields::{Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, Unsupported};
use crate::models::rope;

const MAX_CONV_KERNEL: usize = 16;
const WITH_TOWER: FamilyCompat =
    FamilyCompat { mixes_up_repeated_images: true, ..FamilyCompat::NONE };

pub const NEXT: Family = Family {
    model_type: "qwen3_next",
    architectures: ["Qwen3NextForCausalLM", "Qwen3NextModel"],
    describe: next,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

pub const DENSE: Family = Family {
    model_type: "qwen3_5",
    architectures: ["Qwen3_5ForConditionalGeneration", "Qwen3_5Model"],
    describe: |config| with_qwen3_tower(config, dense),
    names: tensor_names::NESTED,
    compat: WITH_TOWER,
};

pub const MOE: Family = Family {
    model_type: "qwen3_5_moe",
    architectures: ["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeModel"],
    describe: |config| {
        Ok(Description { head_in_tp_plan: true, ..with_qwen3_tower(config, sparse)? })
    },
    names: tensor_names::NESTED,
    compat: WITH_TOWER,
};

pub const DENSE_TEXT: Family = Family {
    model_type: "qwen3_5_text",
    architectures: ["Qwen3_5ForCausalLM", "Qwen3_5TextModel"],
    describe: dense,
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

pub const MOE_TEXT: Family = Family {
    model_type: "qwen3_5_moe_text",
    architectures: ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"],
    describe: sparse,
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

fn next(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_key_value_heads": 2,
    }));
    let mut experts = experts(config, 512, 10)?;
    experts.router.renormalizes = config.flag("norm_topk_prob", true)?;
    moe::with_sparse_step(config, hybrid(Fields(&filled), true)?, experts)
}

fn dense(config: Fields) -> Result<Description, Unsupported> {
    let filled =
        config.with_defaults(json!({"intermediate_size": 12_288, "num_key_value_heads": 4}));
    let mut model = hybrid(Fields(&filled), false)?;
    rope::interleaved_mrope(config, [11, 11, 10], &mut model)?;
    Ok(model)
}

fn sparse(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
    }));
    Ok(moe::with_experts(dense(Fields(&filled))?, experts(config, 256, 8)?, |_| true))
}

fn experts(config: Fields, count: usize, active: usize) -> Result<Experts, Unsupported> {
    let mlp = moe::mlp(config, "shared_expert_intermediate_size", 512)?;
    Ok(Experts {
        shared: Some(SharedExpert { mlp, join: Join::Gated }),
        ..moe::read(config, count, active, moe::mlp(config, "moe_intermediate_size", 512)?)?
    })
}

/// `is_joined` says whether linear attention's projections are stored as two matrices.
fn hybrid(config: Fields, is_joined: bool) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256,
        "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
    }));
    let config = Fields(&filled);
    if config.text("hidden_act", Some("silu"))? != "silu" {
        return Err(config.unsupported("hidden_act", "linear attention uses silu"));
    }
    let options = Attention { is_gated: true, ..llama_like::normed_attention(config)? };
    let mut model = llama_like::describe_partial_rotary(config, options)?;
    let period = config.size("full_attention_interval", 4, MAX_LAYERS)?;
    let kinds = layer_types(config, model.layers.len(), "linear_attention", period)?;
    for (layer, _) in model.layers.iter_mut().zip(kinds).filter(|&(_, is_linear)| is_linear) {
        layer.mixer = Mixer::Linear(linear_attention(config, is_joined)?);
    }
    Ok(Description { norm: Norm { kind: NormKind::RmsFromOne, ..model.norm }, ..model })
}

fn linear_attention(config: Fields, is_joined: bool) -> Result<LinearAttention, Unsupported> {
    let key_heads = config.size("linear_num_key_heads", 16, MAX_HEADS)?;
    let value_heads = config.size("linear_num_value_heads", 32, MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.unsupported("linear_num_key_heads", "it must divide the value heads"));
    }
    Ok(LinearAttention {
        key_heads,
        value_heads,
        key_dim: config.size("linear_key_head_dim", 128, MAX_HEAD_DIM)?,
        value_dim: config.size("linear_value_head_dim", 128, MAX_HEAD_DIM)?,
        taps: config.size("linear_conv_kernel_dim", 4, MAX_CONV_KERNEL)?,
        joins_inputs: is_joined,
        joins_beta: is_joined,
    })
}
