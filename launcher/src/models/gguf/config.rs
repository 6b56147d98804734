//! Turns a GGUF file's metadata back into the `config.json` that our families read.

use serde_json::{Map, Value, json};

use super::architectures::ARCHITECTURES;
use super::error::Problem;
use super::parts::Parts;
use super::rope;
use crate::models::Unsupported;
use crate::models::fields::{
    Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS,
};

pub const EMBEDDING: &str = "token_embd.weight";
const ARCHITECTURE: &str = "general.architecture";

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

    /// A size that the file may list for each layer.
    pub fn size_in(
        self,
        layer: usize,
        key: &str,
        limit: usize,
    ) -> Result<Option<usize>, Unsupported> {
        let Some(Value::Array(all)) = self.get(key) else { return self.optional_size(key, limit) };
        let size =
            all.get(layer).and_then(Value::as_u64).filter(|it| (1..=limit as u64).contains(it));
        let why = format!("each layer needs a size from 1 to {limit}");
        size.map(|size| Some(size as usize))
            .ok_or_else(|| self.fields().unsupported(&self.key(key), why))
    }

    pub fn optional_number(self, key: &str) -> Result<Option<f64>, Unsupported> {
        let number = self.get(key).filter(|number| number.as_f64() != Some(0.0));
        number.map(|_| self.fields().positive(&self.key(key), None)).transpose()
    }

    pub fn hidden(self) -> Result<usize, Unsupported> {
        self.size("embedding_length", MAX_HIDDEN)
    }

    pub fn heads(self) -> Result<usize, Unsupported> {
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
    pub fn layers(self) -> Result<usize, Unsupported> {
        let all = self.size("block_count", MAX_LAYERS)?;
        Ok(all - self.optional_size("nextn_predict_layers", all - 1)?.unwrap_or(0))
    }

    /// `layer_types`, from a list that says which layers are of the type `other`.
    pub fn layer_types(self, key: &str, other: &str) -> Result<Value, Unsupported> {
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
        "intermediate_size": file.size_in(0, "feed_forward_length", MAX_INTERMEDIATE)?,
        "num_hidden_layers": file.layers()?,
        "num_attention_heads": heads,
        "num_key_value_heads":
            file.size_in(0, "attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads),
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

pub fn merged<const COUNT: usize>(objects: [Value; COUNT]) -> Map<String, Value> {
    objects.iter().filter_map(Value::as_object).flat_map(Map::clone).collect()
}
