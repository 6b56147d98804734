//! The arguments of an LLM task.

use crynux_protocol::description::DType;

use super::fields::{Field, Fields};
use super::{Message, ModelKey, TaskError, syntax};
use crate::crynux::release::Release;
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
    pub generation_config: GenerationConfig,
    pub template_args: Entries,
    /// Wide, because a seed out of range passes the schema and fails later.
    pub seed: i128,
    /// `None` is the checkpoint's dtype.
    pub dtype: Option<DType>,
    pub quantize_bits: Option<u8>,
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
        let fields = fields_of(json)?;
        let release = Release::of_task(fields.peek("version").and_then(Json::as_str))
            .ok_or_else(TaskError::newer_release)?;
        Self::read(release, fields, ignored)
    }

    /// Parses it as a worker of `release` does, whatever the task's own `version` says.
    pub fn parse_for(
        release: &'static Release,
        json: &str,
        ignored: &mut dyn FnMut(String),
    ) -> Result<Self, TaskError> {
        Self::read(release, fields_of(json)?, ignored)
    }

    fn read(
        release: &'static Release,
        mut fields: Fields,
        ignored: &mut dyn FnMut(String),
    ) -> Result<Self, TaskError> {
        let dtype = |name: Field| name.one_of(&["float16", "bfloat16", "float32", "auto"]);
        let task = Self {
            release,
            model: fields.required("model")?.non_empty_string()?,
            revision: None,
            messages: fields.required("messages")?.list(|it| Message::read(it, ignored))?,
            tools: fields.nullable("tools", |tools| tools.list(Field::object))?,
            generation_config: fields
                .nullable("generation_config", |it| GenerationConfig::read(it, ignored))?
                .unwrap_or_default(),
            template_args: fields.nullable("template_args", Field::object)?.unwrap_or_default(),
            seed: fields.optional("seed", Field::integer)?.unwrap_or(0),
            dtype: fields.optional("dtype", dtype)?.and_then(|name| name.parse().ok()),
            quantize_bits: fields.nullable("quantize_bits", quantize_bits)?,
        };
        // The relay reads it, so it is no mistake.
        fields.optional("version", Ok)?;
        fields.unread().for_each(ignored);
        if task.messages.iter().any(Message::has_surplus_padding) {
            return Err(TaskError::unsupported(
                "base64 with surplus padding, which only some versions of Python accept,",
            ));
        }
        Ok(task)
    }

    pub fn model_key(&self) -> ModelKey {
        let Self { release, model, revision, dtype, .. } = self;
        ModelKey { name: model.clone(), revision: revision.clone(), dtype: *dtype, release }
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

fn fields_of(json: &str) -> Result<Fields, TaskError> {
    if json.len() as u64 > MAX_TASK_BYTES {
        let what = format_args!("a task over {} MiB", MAX_TASK_BYTES >> 20);
        return Err(TaskError::unsupported(what));
    }
    Fields::of_task(syntax::parse(json)?)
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
        fields.unread().for_each(ignored);
        Ok(config)
    }
}
