//! The supported families, and the lookup by `model_type`.

use crynux_protocol::description::Description;
use serde_json::Value;

use super::{
    TensorNames, gemma, gemma4, glm, gpt_oss, gpt2, llama, mistral, mistral3, moe, phi, qwen,
    qwen3_5, vision_language,
};
use crate::models::fields::{Fields, Unsupported};

static FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mistral3::MISTRAL3,
    mistral3::MINISTRAL3,
    qwen::QWEN2,
    qwen::QWEN3,
    gpt2::GPT2,
    gemma::GEMMA3,
    gemma::GEMMA3_TEXT,
    gemma4::GEMMA4,
    gemma4::GEMMA4_TEXT,
    gemma4::UNIFIED,
    gemma4::UNIFIED_TEXT,
    phi::PHI3,
    moe::MIXTRAL,
    moe::QWEN3_MOE,
    gpt_oss::GPT_OSS,
    glm::GLM4_MOE,
    qwen3_5::NEXT,
    qwen3_5::DENSE,
    qwen3_5::DENSE_TEXT,
    qwen3_5::MOE,
    qwen3_5::MOE_TEXT,
    vision_language::IDEFICS3,
    vision_language::SMOLVLM,
    vision_language::QWEN2_5_VL,
    vision_language::QWEN3_VL,
    vision_language::QWEN3_VL_MOE,
];

#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// The transformers classes whose checkpoints can generate text: with `lm_head`, and without.
    pub architectures: [&'static str; 2],
    pub describe: fn(Fields) -> Result<Description, Unsupported>,
    pub names: TensorNames,
    pub compat: FamilyCompat,
}

/// A family's compatibility rules, which do not change its arithmetic.
#[derive(Clone, Copy, Debug)]
pub struct FamilyCompat {
    /// The `attn_implementation` that transformers picks, and the only one that is accepted.
    pub attention: &'static str,
    /// Whether its `describe` reads `per_layer_config`, which is otherwise refused.
    pub has_per_layer_config: bool,
    /// Whether `auto_map` is ignored, since it names code that is now part of transformers.
    pub ignores_remote_code: bool,
    /// Why the stock worker gives different results for text alone, outside tensor parallel.
    pub differs_on_device_map: Option<&'static str>,
    /// Whether transformers 5.19 repeats each patch, and not each image, for several rows.
    pub mixes_up_repeated_images: bool,
}

impl FamilyCompat {
    pub const NONE: Self = Self {
        attention: "sdpa",
        has_per_layer_config: false,
        ignores_remote_code: false,
        differs_on_device_map: None,
        mixes_up_repeated_images: false,
    };
}

impl Family {
    /// Whether its checkpoints may have a prediction head that we can run.
    pub fn has_prediction_head(&self) -> bool {
        self.model_type.starts_with(qwen3_5::DENSE.model_type)
    }

    pub fn of(config: Fields) -> Result<&'static Self, Unsupported> {
        let model_type = config.get("model_type").and_then(Value::as_str);
        let Some(family) = FAMILIES.iter().find(|family| Some(family.model_type) == model_type)
        else {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            let why = format!("the model types that run are {}", known.join(", "));
            return Err(config.unsupported("model_type", why));
        };
        let is_ours = |class: &Value| {
            let class = class.as_str().unwrap_or_default();
            family.architectures.iter().any(|ours| ours.eq_ignore_ascii_case(class))
        };
        let classes = config.get("architectures").and_then(Value::as_array);
        if classes.is_some_and(|classes| !classes.is_empty() && !classes.iter().any(is_ours)) {
            let why = format!("this model type runs as {}", family.architectures[0]);
            return Err(config.unsupported("architectures", why));
        }
        Ok(family)
    }
}
