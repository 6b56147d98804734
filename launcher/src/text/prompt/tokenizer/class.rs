//! Chooses a model's tokenizer class as `AutoTokenizer` does. Most classes ignore much of
//! `tokenizer.json`.

use std::path::Path;

use crynux_protocol::plan::Transformers;
use serde_json::Value;

use super::TokenizerError;
use crate::text::prompt::JsonObject;

const END_OF_TEXT: &str = "<|endoftext|>";

/// Whether the tokenizer's class or its `tokenizer.json` decides, where the two disagree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerMode {
    /// The class that the configuration names, as in transformers. Some models name a wrong one.
    AutoTokenizer(Transformers),
    /// `tokenizer.json` as it is saved.
    TokenizerJson,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerClass {
    /// `TokenizersBackend`: the file as it is.
    AsSaved,
    Gpt2,
    Qwen2,
    Qwen35,
    Llama,
    Gemma,
}

impl TokenizerClass {
    /// `model` is `config.json`, and `config` is `tokenizer_config.json`.
    pub fn choose(
        folder: &Path,
        model: &JsonObject,
        config: &JsonObject,
        transformers: Transformers,
    ) -> Result<Self, TokenizerError> {
        let code = config.get("auto_map");
        if code.is_some_and(|code| code.is_array() || !code["AutoTokenizer"].is_null()) {
            return Err(TokenizerError::Unsupported("remote code (auto_map)".into()));
        }
        if is_as_saved_repository(folder, transformers) {
            return Ok(Self::AsSaved);
        }
        let declared = text(config, "tokenizer_class").or(text(model, "tokenizer_class"));
        let declared = declared.map(|name| name.trim_end_matches("Fast"));
        Ok(match (text(model, "model_type"), declared) {
            // Qwen3.5's checkpoints declare Qwen2's class, which splits combining marks otherwise.
            (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _)
            | (Some("qwen3_5_text"), None)
                if transformers == Transformers::V5_19 =>
            {
                Self::Qwen35
            }
            (Some("mistral" | "mistral3" | "ministral3" | "glm4_moe" | "phi3" | "smolvlm"), _) => {
                Self::AsSaved
            }
            (Some("qwen2"), _)
            | (Some("qwen3" | "qwen3_moe" | "qwen3_next"), None)
            | (Some("qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe"), None)
            | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            (Some("qwen3_5" | "qwen3_5_moe"), None) | (_, Some("Qwen3_5Tokenizer")) => Self::Qwen35,
            (Some("gpt2"), None) | (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (Some("gemma3" | "gemma3_text"), None) | (_, Some("GemmaTokenizer")) => Self::Gemma,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (_, None | Some("TokenizersBackend" | "PreTrainedTokenizer" | "BloomTokenizer")) => {
                Self::AsSaved
            }
            (_, Some(other)) => {
                return Err(TokenizerError::Unsupported(format!("the class {other}")));
            }
        })
    }

    /// The class's special tokens, for when the files do not name them.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::AsSaved => &[],
            Self::Gpt2 => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
            ],
            Self::Qwen2 | Self::Qwen35 => &[
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", END_OF_TEXT),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        }
    }
}

/// Whether transformers would honour `fix_mistral_regex` for a large vocabulary of this model.
pub fn may_patch_regex(model: &JsonObject) -> bool {
    text(model, "transformers_version").is_none_or(|version| {
        let is_before_5 = version.starts_with("4.")
            || ["5.0.0.dev", "5.0.0rc"].iter().any(|start| version.starts_with(start));
        is_before_5 && matches!(text(model, "model_type"), Some("mistral" | "mistral3"))
    })
}

/// Whether transformers uses `tokenizer.json` and ignores the declared class. It goes by the hub
/// id, which a cached model has in its path: `models--<org>--<name>/snapshots/<commit>`.
fn is_as_saved_repository(folder: &Path, transformers: Transformers) -> bool {
    let distilled = match transformers {
        Transformers::V5_14 => "models--deepseek-ai--deepseek-r1-distill-",
        Transformers::V5_19 => "models--deepseek-ai--deepseek-r1-distill-llama-",
    };
    let repository = folder.ancestors().nth(2).and_then(Path::file_name).unwrap_or_default();
    let repository = repository.to_string_lossy().to_lowercase();
    [distilled, "models--deepseek-ai--deepseek-coder-"]
        .iter()
        .any(|prefix| repository.starts_with(prefix))
}

fn text<'a>(object: &'a JsonObject, key: &str) -> Option<&'a str> {
    object.get(key).and_then(Value::as_str)
}
