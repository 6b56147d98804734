//! The arguments of an LLM task.

use crynux_protocol::description::DType;

use super::fields::{Field, Fields};
use super::{Block, Content, Message, TaskError, syntax};
use crate::text::prompt::{Entries, Json};
use crate::text::vision_input::ImageFile;

/// Room for a conversation with many images.
pub const MAX_TASK_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct LlmTask {
    pub model: String,
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Entries>>,
    pub generation_config: GenerationConfig,
    pub template_args: Entries,
    /// Wide, because a seed out of range passes the schema and fails later.
    pub seed: i128,
    /// `None` is the checkpoint's dtype.
    pub dtype: Option<DType>,
    pub quantize_bits: Option<u8>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Must match the stock worker, even where that doubles a BOS token.
    Crynux,
    /// A user's own prompt, which gets special tokens only if no template has written them, and
    /// need not have the stock worker's bytes.
    Prompt,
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
    /// Checks the schema only. [`prepare`](super::prepare()) checks that the values can run.
    pub fn parse(json: &str) -> Result<Self, TaskError> {
        Self::parse_naming(json, &mut drop)
    }

    /// The same, and tells `ignored` the place of each key that the stock schema drops.
    pub fn parse_naming(json: &str, ignored: &mut dyn FnMut(String)) -> Result<Self, TaskError> {
        if json.len() as u64 > MAX_TASK_BYTES {
            return Err(TaskError::unsupported(format_args!(
                "a task over {} MiB",
                MAX_TASK_BYTES >> 20
            )));
        }
        let mut fields = Fields::of_task(syntax::parse(json)?)?;
        let dtype = |name: Field| name.one_of(&["float16", "bfloat16", "float32", "auto"]);
        let task = Self {
            model: fields.required("model")?.non_empty_string()?,
            messages: fields.required("messages")?.list(|it| Message::read(it, ignored))?,
            tools: fields.nullable("tools", |tools| tools.list(Field::object))?,
            generation_config: fields
                .nullable("generation_config", |it| GenerationConfig::read(it, ignored))?
                .unwrap_or_default(),
            template_args: fields.nullable("template_args", Field::object)?.unwrap_or_default(),
            seed: fields.optional("seed", Field::integer)?.unwrap_or(0),
            dtype: fields.optional("dtype", dtype)?.and_then(|name| name.parse().ok()),
            quantize_bits: fields.nullable("quantize_bits", quantize_bits)?,
            origin: Origin::Crynux,
        };
        fields.unread().for_each(ignored);
        if task.messages.iter().any(Message::has_surplus_padding) {
            return Err(TaskError::unsupported(
                "base64 with surplus padding, which only some versions of Python accept,",
            ));
        }
        Ok(task)
    }

    pub fn has_own_template(&self) -> bool {
        self.template_args.iter().any(|(name, _)| name == "chat_template")
    }

    /// How much text its messages hold.
    pub fn text_bytes(&self) -> usize {
        self.messages.iter().map(Message::text_bytes).sum()
    }

    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| message.images().next().is_some())
    }

    /// Puts images before the text of a task [from a prompt](Self::from_prompt).
    pub fn with_images(mut self, files: &[ImageFile]) -> Self {
        if let ([_, ..], Some(Some(content))) = (files, &mut self.messages[0].content)
            && let Content::Text(text) = content
        {
            let images = files.iter().map(|file| Block::Image { base64: file.to_base64() });
            *content = Content::Blocks(images.chain([Block::Text(text.clone())]).collect());
        }
        self
    }

    /// One user message, with the model's own sampling settings.
    pub fn from_prompt(
        model: &str,
        prompt: &str,
        max_new_tokens: Option<usize>,
        seed: Option<u64>,
        dtype: Option<DType>,
    ) -> Self {
        let content = Some(Some(Content::Text(prompt.into())));
        let max_new_tokens = max_new_tokens.map(|count| count as i128);
        Self {
            model: model.into(),
            messages: vec![Message { role: Some("user"), content, ..Message::default() }],
            tools: None,
            generation_config: GenerationConfig { max_new_tokens, ..GenerationConfig::default() },
            template_args: Entries::new(),
            seed: seed.unwrap_or(0).into(),
            dtype,
            quantize_bits: None,
            origin: Origin::Prompt,
        }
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
        fields.unread().for_each(ignored);
        Ok(config)
    }
}
