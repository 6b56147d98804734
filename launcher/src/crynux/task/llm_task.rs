//! The arguments of an LLM task.

use crynux_protocol::description::DType;

use super::fields::{Field, Fields};
use super::{Message, ModelKey, Quantization, TaskError, strict, syntax};
use crate::crynux::release::{Release, Schema};
use crate::text::prompt::{Entries, Json};

/// Room for a conversation with many images.
pub const MAX_TASK_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct LlmTask {
    /// Whose rules it is run by.
    pub release: &'static Release,
    pub model: String,
    pub revision: Option<String>,
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Entries>>,
    /// `none` or `auto`. The others constrain the answer, and are refused.
    pub tool_choice: Option<&'static str>,
    pub generation_config: GenerationConfig,
    pub template_args: Entries,
    /// Wide, because a seed out of range passes the schema and fails later.
    pub seed: i128,
    /// `None` is the checkpoint's dtype.
    pub dtype: Option<DType>,
    pub quantize_bits: Option<u8>,
    pub quantization: Option<Quantization>,
}

/// What a task may set. A setting that is `None` is left to the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    pub max_new_tokens: Option<i128>,
    pub stop_strings: Option<Vec<String>>,
    pub do_sample: Option<bool>,
    pub num_beams: Option<i128>,
    pub temperature: Option<f64>,
    pub typical_p: Option<f64>,
    pub top_k: Option<i128>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub num_return_sequences: Option<i128>,
}

impl LlmTask {
    /// Checks only the schema, of the release that the task's `version` names.
    /// [`prepare`](super::prepare()) checks that the values can run.
    pub fn parse(json: &str) -> Result<Self, TaskError> {
        Self::parse_reporting_ignored(json, &mut drop)
    }

    /// Like [`Self::parse`], and calls `ignored` with the path of each key that the stock schema
    /// drops.
    pub fn parse_reporting_ignored(
        json: &str,
        ignored: &mut dyn FnMut(String),
    ) -> Result<Self, TaskError> {
        let task = syntax::parse_task(json)?;
        let release = Release::of_task(task.get("version").and_then(Json::as_str))
            .ok_or_else(TaskError::newer_release)?;
        Self::read(release, task, ignored)
    }

    /// Parses it as a worker of `release` does, whatever the task's own `version` says.
    pub fn parse_for(
        release: &'static Release,
        json: &str,
        ignored: &mut dyn FnMut(String),
    ) -> Result<Self, TaskError> {
        Self::read(release, syntax::parse_task(json)?, ignored)
    }

    fn read(
        release: &'static Release,
        task: Json,
        ignored: &mut dyn FnMut(String),
    ) -> Result<Self, TaskError> {
        let mut fields = Fields::of_task(task, release.schema)?;
        let tool = match release.schema {
            Schema::Lenient => Field::object,
            Schema::Strict => strict::tool,
        };
        let dtype = |name: Field| name.one_of(&["float16", "bfloat16", "float32", "auto"]);
        let mut task = Self {
            release,
            model: fields.required("model")?.non_empty_string()?,
            revision: None,
            messages: fields.required("messages")?.list(|it| Message::read(it, ignored))?,
            tools: fields.nullable("tools", |tools| tools.list(tool))?,
            tool_choice: None,
            generation_config: fields
                .nullable("generation_config", |it| GenerationConfig::read(it, ignored))?
                .unwrap_or_default(),
            template_args: fields.nullable("template_args", Field::object)?.unwrap_or_default(),
            seed: fields.optional("seed", Field::integer)?.unwrap_or(0),
            dtype: fields.optional("dtype", dtype)?.and_then(|name| name.parse().ok()),
            quantize_bits: None,
            quantization: None,
        };
        match release.schema {
            Schema::Lenient => {
                task.quantize_bits = fields.nullable("quantize_bits", quantize_bits)?;
                // The relay reads it, so it is no mistake.
                fields.optional("version", Ok)?;
                fields.unread().for_each(ignored);
            }
            Schema::Strict => strict::read_own_keys(fields, &mut task)?,
        }
        if task.messages.iter().any(Message::has_surplus_padding) {
            return Err(TaskError::unsupported(
                "base64 with surplus padding, which only some versions of Python accept,",
            ));
        }
        Ok(task)
    }

    pub fn model_key(&self) -> ModelKey {
        let &Self { release, ref model, ref revision, dtype, quantization, .. } = self;
        ModelKey { name: model.clone(), revision: revision.clone(), dtype, quantization, release }
    }

    /// The `template_args` that reach the template.
    pub(super) fn effective_template_args(&self) -> impl Iterator<Item = &(String, Json)> {
        let is_fixed = |name: &str| match name {
            "tokenize" | "add_generation_prompt" => true,
            "tools" => self.tools.is_some(),
            "tool_choice" => self.tool_choice.is_some(),
            _ => false,
        };
        let is_lenient = self.release.schema == Schema::Lenient;
        self.template_args.iter().filter(move |(name, _)| is_lenient || !is_fixed(name))
    }

    pub fn has_custom_template(&self) -> bool {
        self.template_args.iter().any(|(name, _)| name == "chat_template")
    }

    /// How many bytes of text the messages hold.
    pub fn text_bytes(&self) -> usize {
        self.messages.iter().map(Message::text_bytes).sum()
    }

    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| message.images().next().is_some())
    }
}

fn quantize_bits(field: Field) -> Result<u8, TaskError> {
    match field.value {
        Json::Integer(bits @ (4 | 8)) => Ok(bits as u8),
        _ => Err(field.expected("4 or 8")),
    }
}

impl GenerationConfig {
    fn read(field: Field, ignored: &mut dyn FnMut(String)) -> Result<Self, TaskError> {
        let mut fields = field.fields()?;
        let config = Self {
            max_new_tokens: fields.optional("max_new_tokens", Field::integer)?,
            stop_strings: fields.optional("stop_strings", |strings| strings.list(Field::string))?,
            do_sample: fields.optional("do_sample", Field::boolean)?,
            num_beams: fields.optional("num_beams", Field::integer)?,
            temperature: fields.optional("temperature", Field::float)?,
            typical_p: fields.optional("typical_p", Field::float)?,
            top_k: fields.optional("top_k", Field::integer)?,
            top_p: fields.optional("top_p", Field::float)?,
            min_p: fields.optional("min_p", Field::float)?,
            repetition_penalty: fields.optional("repetition_penalty", Field::float)?,
            num_return_sequences: fields.optional("num_return_sequences", Field::integer)?,
        };
        fields.finish(ignored)?;
        Ok(config)
    }
}
