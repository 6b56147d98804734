//! Turns a GGUF file's metadata back into the `config.json` that our families read.

use serde_json::{Map, Value, json};

use super::error::Problem;
use super::parts::Parts;
use super::rope;
use crate::models::Unsupported;
use crate::models::fields::{
    Fields, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS,
    MAX_POSITIONS,
};

pub const EMBEDDING: &str = "token_embd.weight";
const ARCHITECTURE: &str = "general.architecture";

/// Adds a family's own keys to those that all have.
type Extras = fn(Settings) -> Result<Value, Unsupported>;

/// llama.cpp's name for each architecture, and the `model_type` that it runs as. On text alone, a
/// vision model's three positions are equal, so its M-RoPE is plain RoPE.
const ARCHITECTURES: [(&str, &str, Extras); 12] = [
    ("llama", "llama", llama),
    ("qwen2", "qwen2", |_| Ok(json!({}))),
    ("qwen2vl", "qwen2", |_| Ok(json!({}))),
    ("qwen3", "qwen3", |_| Ok(json!({}))),
    ("qwen3vl", "qwen3", |_| Ok(json!({}))),
    ("qwen3moe", "qwen3_moe", qwen_experts),
    ("qwen3vlmoe", "qwen3_moe", qwen_experts),
    ("qwen35", "qwen3_5_text", qwen3_5),
    ("qwen35moe", "qwen3_5_moe_text", qwen3_5_moe),
    ("gemma3", "gemma3_text", gemma3),
    ("phi3", "phi3", phi3),
    ("gpt2", "gpt2", gpt2),
];

/// The keys under the architecture's name.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub parts: &'a Parts<'a>,
    pub architecture: &'a str,
}

impl<'a> Settings<'a> {
    pub fn fields(self) -> Fields<'a> {
        Fields(&self.parts.metadata)
    }

    pub fn key(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.fields().get(&self.key(key))
    }

    pub fn size(self, key: &str, limit: usize) -> Result<usize, Unsupported> {
        self.fields().size(&self.key(key), 0, limit)
    }

    /// llama.cpp writes 0 for some sizes that do not apply.
    pub fn optional_size(self, key: &str, limit: usize) -> Result<Option<usize>, Unsupported> {
        self.get(key).filter(|&size| *size != 0).map(|_| self.size(key, limit)).transpose()
    }

    pub fn optional_number(self, key: &str) -> Result<Option<f64>, Unsupported> {
        let number = self.get(key).filter(|number| number.as_f64() != Some(0.0));
        number.map(|_| self.fields().positive(&self.key(key), None)).transpose()
    }

    fn hidden(self) -> Result<usize, Unsupported> {
        self.size("embedding_length", MAX_HIDDEN)
    }

    fn heads(self) -> Result<usize, Unsupported> {
        self.size("attention.head_count", MAX_HEADS)
    }

    pub fn head_dim(self) -> Result<usize, Unsupported> {
        let stated = self.optional_size("attention.key_length", MAX_HEAD_DIM)?;
        Ok(stated.unwrap_or(self.hidden()? / self.heads()?))
    }

    pub fn context(self) -> Result<usize, Unsupported> {
        self.size("context_length", MAX_POSITIONS)
    }

    /// All layers but those at the end that predict further tokens.
    fn layers(self) -> Result<usize, Unsupported> {
        let all = self.size("block_count", MAX_LAYERS)?;
        Ok(all - self.optional_size("nextn_predict_layers", all - 1)?.unwrap_or(0))
    }

    /// `layer_types`, from a list that says which layers are of the type `other`.
    fn layer_types(self, key: &str, other: &str) -> Result<Value, Unsupported> {
        let flags = self.fields().list::<bool>(&self.key(key), "true or false")?;
        let name = |is_other| if is_other { other } else { "full_attention" };
        let layers = self.layers()?;
        Ok(flags.map_or(Value::Null, |flags| flags.into_iter().take(layers).map(name).collect()))
    }
}

pub fn config_json(parts: &Parts) -> Result<Map<String, Value>, Problem> {
    let fields = Fields(&parts.metadata);
    if fields.optional_text("general.type")?.is_some_and(|kind| kind != "model") {
        return Err(fields.unsupported("general.type", "give the language model's file").into());
    }
    let name = fields.text(ARCHITECTURE, None)?;
    let Some(&(architecture, model_type, extras)) = ARCHITECTURES.iter().find(|it| it.0 == name)
    else {
        let why = format!("those that run are {}", ARCHITECTURES.map(|it| it.0).join(", "));
        return Err(fields.unsupported(ARCHITECTURE, why).into());
    };
    fields.forbid(&["prism.hadamard.version"], "the weights must not be rotated")?;

    let file = Settings { parts, architecture };
    let (_, embedding) =
        parts.tensors.get(EMBEDDING).ok_or_else(|| Problem::MissingTensor(EMBEDDING.into()))?;
    let heads = file.heads()?;
    let common = json!({
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": file.hidden()?,
        "intermediate_size": file.optional_size("feed_forward_length", MAX_INTERMEDIATE)?,
        "num_hidden_layers": file.layers()?,
        "num_attention_heads": heads,
        "num_key_value_heads":
            file.optional_size("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads),
        "head_dim": file.head_dim()?,
        "max_position_embeddings": file.context()?,
        "rms_norm_eps": file.optional_number("attention.layer_norm_rms_epsilon")?,
        "is_causal": file.get("attention.causal"),
        "attention_bias": parts.tensors.keys().any(|name| name.ends_with("attn_output.bias")),
        "tie_word_embeddings": !parts.has("output.weight"),
    });
    let mut config = merged([common, rope::config(file)?, extras(file)?]);
    config.retain(|_, value| !value.is_null());
    // Of the nulls, only this one does not mean the family's default.
    config.entry("sliding_window").or_insert(Value::Null);
    Ok(config)
}

fn merged<const COUNT: usize>(objects: [Value; COUNT]) -> Map<String, Value> {
    objects.iter().filter_map(Value::as_object).flat_map(Map::clone).collect()
}

fn experts(file: Settings) -> Result<Value, Unsupported> {
    let count = file.size("expert_count", MAX_EXPERTS)?;
    let active = file.size("expert_used_count", count)?;
    Ok(json!({"num_local_experts": count, "num_experts_per_tok": active}))
}

/// Also Mistral, whose sliding window the file does not record, and Mixtral.
fn llama(file: Settings) -> Result<Value, Unsupported> {
    Ok(if file.optional_size("expert_count", MAX_EXPERTS)?.is_some() {
        merged([json!({"model_type": "mixtral"}), experts(file)?]).into()
    } else if file.hidden()?.is_multiple_of(file.heads()?) {
        json!({"mlp_bias": file.parts.has("blk.0.ffn_down.bias")})
    } else {
        json!({"model_type": "mistral"})
    })
}

fn qwen_experts(file: Settings) -> Result<Value, Unsupported> {
    let size = file.size("expert_feed_forward_length", MAX_INTERMEDIATE)?;
    let own = json!({"moe_intermediate_size": size, "norm_topk_prob": true});
    Ok(merged([experts(file)?, own]).into())
}

fn qwen3_5(file: Settings) -> Result<Value, Unsupported> {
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

fn qwen3_5_moe(file: Settings) -> Result<Value, Unsupported> {
    let size = file.size("expert_shared_feed_forward_length", MAX_INTERMEDIATE)?;
    let shared = json!({"shared_expert_intermediate_size": size});
    Ok(merged([qwen3_5(file)?, qwen_experts(file)?, shared]).into())
}

fn gemma3(file: Settings) -> Result<Value, Unsupported> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = file.optional_size("attention.sliding_window", MAX_POSITIONS)?;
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

fn phi3(file: Settings) -> Result<Value, Unsupported> {
    Ok(json!({
        "sliding_window": file.optional_size("attention.sliding_window", MAX_POSITIONS)?,
        "original_max_position_embeddings": rope::original_context(file)?,
    }))
}

fn gpt2(file: Settings) -> Result<Value, Unsupported> {
    Ok(json!({
        "n_inner": file.size("feed_forward_length", MAX_INTERMEDIATE)?,
        "layer_norm_epsilon": file.optional_number("attention.layer_norm_epsilon")?,
    }))
}
