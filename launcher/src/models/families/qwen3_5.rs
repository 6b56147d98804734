//! Qwen3.5, in which most layers have linear attention.

use crynux_protocol::description::{
    Attention, Description, Join, LinearAttention, Mixer, Norm, NormKind, SharedExpert,
};
use serde_json::json;

use super::common::{describe_text_config, layer_types};
use super::registry::{Family, FamilyCompat};
use super::{llama_like, moe, tensor_names};
use crate::models::fields::{Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, Unsupported};
use crate::models::{rope, vision};

const MAX_CONV_KERNEL: usize = 16;
const WITH_TOWER: FamilyCompat =
    FamilyCompat { mixes_up_repeated_images: true, ..FamilyCompat::NONE };

pub const DENSE: Family = Family {
    model_type: "qwen3_5",
    architectures: ["Qwen3_5ForConditionalGeneration", "Qwen3_5Model"],
    describe: |config| with_tower(config, dense),
    names: tensor_names::NESTED,
    compat: WITH_TOWER,
};

pub const MOE: Family = Family {
    model_type: "qwen3_5_moe",
    architectures: ["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeModel"],
    describe: |config| Ok(Description { head_in_tp_plan: true, ..with_tower(config, sparse)? }),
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

fn with_tower(
    config: Fields,
    text: fn(Fields) -> Result<Description, Unsupported>,
) -> Result<Description, Unsupported> {
    let model = describe_text_config(config, false, text)?;
    Ok(Description { vision: Some(vision::qwen3_vl(config, &model)?), ..model })
}

fn dense(config: Fields) -> Result<Description, Unsupported> {
    hybrid(Fields(
        &config.with_defaults(json!({"intermediate_size": 12_288, "num_key_value_heads": 4})),
    ))
}

fn sparse(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
    }));
    let mut experts = moe::read(config, 256, 8, moe::mlp(config, "moe_intermediate_size", 512)?)?;
    let mlp = moe::mlp(config, "shared_expert_intermediate_size", 512)?;
    experts.shared = Some(SharedExpert { mlp, join: Join::Gated });
    Ok(moe::with_experts(hybrid(Fields(&filled))?, experts, |_| true))
}

fn hybrid(config: Fields) -> Result<Description, Unsupported> {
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
    rope::interleaved_mrope(config, [11, 11, 10], &mut model)?;
    let period = config.size("full_attention_interval", 4, MAX_LAYERS)?;
    let kinds = layer_types(config, model.layers.len(), "linear_attention", period)?;
    for (layer, _) in model.layers.iter_mut().zip(kinds).filter(|&(_, is_linear)| is_linear) {
        layer.mixer = Mixer::Linear(linear_attention(config)?);
    }
    Ok(Description { norm: Norm { kind: NormKind::RmsFromOne, ..model.norm }, ..model })
}

fn linear_attention(config: Fields) -> Result<LinearAttention, Unsupported> {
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
        joins_inputs: false,
        joins_beta: false,
    })
}
