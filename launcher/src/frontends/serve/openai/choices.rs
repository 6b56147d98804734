//! The list of choices that chat and plain completions both answer with.

use std::marker::PhantomData;

use serde_json::{Value, json};

use crate::frontends::serve::generation::{
    Endpoint, EventStream, GenerationParams, Input, Metadata, Reply, Update, Usage,
};
use crate::frontends::serve::options::MAX_CHOICES;
use crate::frontends::serve::params::Params;
use crate::text::reply::FinishReason;
use crate::web::http::ApiError;

/// What differs between the two.
pub trait ChoiceFormat: Send + 'static {
    const KIND: &str;
    const ID_PREFIX: &str;
    /// The `object` of a whole response.
    const OBJECT: &str;
    /// The `object` of a streamed chunk.
    const CHUNK_OBJECT: &str;

    fn read(params: &mut Params, generation: &mut GenerationParams) -> Result<Input, ApiError>;
    /// Writes a whole choice, without its index and finish reason. `id` is unique to the response.
    fn whole(choice: usize, reply: &Reply, id: &str) -> Value;
    /// Writes a streamed one in the same way.
    fn chunk(update: &Update, id: &str) -> Value;
}

pub struct ChoiceWriter<F> {
    include_usage: bool,
    format: PhantomData<F>,
}

impl<F: ChoiceFormat> Endpoint for ChoiceWriter<F> {
    const KIND: &str = F::KIND;

    fn read(params: &mut Params) -> Result<(Self, Input, GenerationParams), ApiError> {
        let limits = ["max_tokens", "max_completion_tokens", "n_predict"];
        let mut generation = GenerationParams::read(params, &limits, "stop")?;
        generation.choices = params.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        let mut include_usage = false;
        if let Some(mut options) = params.object("stream_options")? {
            include_usage = options.flag("include_usage")?.unwrap_or(false);
            options.skip(&["include_obfuscation"]);
            options.finish()?;
        }
        let input = F::read(params, &mut generation)?;
        Ok((Self { include_usage, format: PhantomData }, input, generation))
    }

    fn whole(&self, metadata: &Metadata, replies: &[Reply], usage: Usage) -> Value {
        let choice =
            |(index, reply)| with_index(F::whole(index, reply, &metadata.id), index, reply);
        let choices = replies.iter().enumerate().map(choice).collect();
        let mut body = Self::envelope(metadata, F::OBJECT, choices);
        body["usage"] = usage_json(usage);
        body
    }

    fn stream_update(&mut self, metadata: &Metadata, update: Update, stream: &mut EventStream) {
        let choice = with_index(F::chunk(&update, &metadata.id), update.choice, update.reply);
        stream.data(self.chunk(metadata, vec![choice], Value::Null));
    }

    fn stream_end(
        &mut self,
        metadata: &Metadata,
        _: &[Reply],
        outcome: Result<Usage, ApiError>,
        stream: &mut EventStream,
    ) {
        match outcome {
            Err(error) => return stream.data(error.body()),
            Ok(usage) if self.include_usage => {
                stream.data(self.chunk(metadata, Vec::new(), usage_json(usage)));
            }
            Ok(_) => {}
        }
        stream.data("[DONE]");
    }
}

impl<F: ChoiceFormat> ChoiceWriter<F> {
    fn envelope(metadata: &Metadata, object: &str, choices: Vec<Value>) -> Value {
        json!({
            "id": format!("{}-{}", F::ID_PREFIX, metadata.id),
            "object": object,
            "created": metadata.created,
            "model": metadata.model,
            "system_fingerprint": metadata.fingerprint,
            "choices": choices,
        })
    }

    fn chunk(&self, metadata: &Metadata, choices: Vec<Value>, usage: Value) -> Value {
        let mut chunk = Self::envelope(metadata, F::CHUNK_OBJECT, choices);
        if self.include_usage {
            chunk["usage"] = usage;
        }
        chunk
    }
}

fn with_index(mut choice: Value, index: usize, reply: &Reply) -> Value {
    let finish_reason = reply.finish_reason.as_ref().map(|reason| match reason {
        FinishReason::Eos | FinishReason::StopString(_) => "stop",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
    });
    choice["index"] = index.into();
    choice["finish_reason"] = finish_reason.into();
    choice
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
        "completion_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
    })
}
