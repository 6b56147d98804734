//! Idefics3, SmolVLM, Qwen2.5-VL and Qwen3-VL: a standard decoder with a vision tower.

use crynux_protocol::description::Description;
use serde_json::json;

use super::common::describe_text_config;
use super::registry::{Family, FamilyCompat};
use super::{llama, llama_like, qwen, tensor_names};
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
    describe: describe_qwen3_vl,
    names: tensor_names::NESTED,
    compat: FamilyCompat::NONE,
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

fn describe_qwen3_vl(config: Fields) -> Result<Description, Unsupported> {
    let model = describe_text_config(config, false, |text| {
        let filled = text.with_defaults(json!({
            "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
            "head_dim": 128, "max_position_embeddings": 128_000, "rope_theta": 5e5,
        }));
        let text = Fields(&filled);
        let mut model = llama_like::describe(text, llama_like::normed_attention(text)?)?;
        rope::interleaved_mrope(text, [24, 20, 20], &mut model)?;
        Ok(Description { has_tp_plan: false, ..model })
    })?;
    Ok(Description { vision: Some(vision::qwen3_vl(config, &model)?), ..model })
}
