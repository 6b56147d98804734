//! Idefics3, SmolVLM, Qwen2.5-VL and Qwen3-VL: a standard decoder with a vision tower.

use crynux_protocol::description::Description;
use serde_json::json;

use super::common::describe_text_config;
use super::registry::{Family, FamilyCompat};
use super::{llama, llama_like, moe, qwen, tensor_names};
use crate::models::fields::{Fields, Unsupported};
use crate::models::{rope, vision};

pub const IDEFICS3: Family = Family {
    model_type: "idefics3",
    architectures: ["Idefics3ForConditionalGeneration", "Idefics3Model"],
    describe: describe_idefics3,
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

pub const SMOLVLM: Family = Family {
    model_type: "smolvlm",
    architectures: ["SmolVLMForConditionalGeneration", "SmolVLMModel"],
    ..IDEFICS3
};

pub const QWEN2_5_VL: Family = Family {
    model_type: "qwen2_5_vl",
    architectures: ["Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLModel"],
    describe: describe_qwen2_5_vl,
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

pub const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl",
    architectures: ["Qwen3VLForConditionalGeneration", "Qwen3VLModel"],
    describe: |config| with_qwen3_tower(config, qwen3_text),
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
};

pub const QWEN3_VL_MOE: Family = Family {
    model_type: "qwen3_vl_moe",
    architectures: ["Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel"],
    describe: |config| {
        let model = with_qwen3_tower(config, qwen3_moe_text)?;
        // Its language model is tied by default. Splitting an embedding alone moves no bit.
        Ok(Description { declares_tied_head: model.declares_tied_head && model.tied_head, ..model })
    },
    ..QWEN3_VL
};

fn describe_idefics3(config: Fields) -> Result<Description, Unsupported> {
    let model = describe_text_config(config, false, |text| {
        match text.text("model_type", Some("llama"))? {
            "llama" => (llama::LLAMA.describe)(text),
            _ => Err(text.unsupported("model_type", "the language model must be a llama")),
        }
    })?;
    Ok(Description { vision: Some(vision::idefics3(config, &model)?), ..model })
}

fn describe_qwen2_5_vl(config: Fields) -> Result<Description, Unsupported> {
    // Early checkpoints keep the language model's keys at the top.
    let model = match config.get("text_config") {
        Some(_) => describe_text_config(config, false, qwen2_5_text)?,
        None => Description {
            head_in_tp_plan: false,
            declares_tied_head: false,
            ..qwen2_5_text(config)?
        },
    };
    Ok(Description { vision: Some(vision::qwen2_5_vl(config, &model)?), ..model })
}

fn qwen2_5_text(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 152_064, "hidden_size": 8192, "intermediate_size": 29_568,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80,
    }));
    // Qwen2.5-VL's attention ignores this key.
    filled.remove("head_dim");
    let config = Fields(&filled);
    let mut model = (qwen::QWEN2.describe)(config)?;
    rope::chunked_mrope(config, &mut model)?;
    Ok(model)
}

pub fn with_qwen3_tower(
    config: Fields,
    text: fn(Fields) -> Result<Description, Unsupported>,
) -> Result<Description, Unsupported> {
    let model = describe_text_config(config, false, text)?;
    Ok(Description { vision: Some(vision::qwen3_vl(config, &model)?), ..model })
}

fn qwen3_text(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 128_000, "rope_theta": 5e5,
    }));
    let config = Fields(&filled);
    let mut model = llama_like::describe(config, llama_like::normed_attention(config)?)?;
    rope::interleaved_mrope(config, [24, 20, 20], &mut model)?;
    Ok(Description { has_tp_plan: false, ..model })
}

fn qwen3_moe_text(config: Fields) -> Result<Description, Unsupported> {
    let filled = config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": null,
        "tie_word_embeddings": true,
    }));
    let model = qwen3_text(Fields(&filled))?;
    let model = Description { has_tp_plan: true, experts_in_tp_plan: false, ..model };
    let experts = moe::read(config, 60, 4, moe::mlp(config, "moe_intermediate_size", 1408)?)?;
    moe::with_sparse_step(config, model, experts)
}
