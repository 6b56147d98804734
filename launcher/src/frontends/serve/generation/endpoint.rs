//! What an API implements to generate text.

use std::fmt::{Display, Write};

use serde_json::Value;

use super::{BlockEvent, GenerationParams, Input, Reply, TokenLogprobs, Usage};
use crate::frontends::serve::params::Params;
use crate::web::http::ApiError;

/// One API's translation of a request, and of its replies. A value holds what it must remember of
/// the request.
pub trait Endpoint: Sized + Send + 'static {
    /// The request's kind on the status page.
    const KIND: &str;

    /// Reads every parameter but `model`.
    fn read(params: &mut Params) -> Result<(Self, Input, GenerationParams), ApiError>;
    /// The body of a response that is not streamed.
    fn whole(&self, metadata: &Metadata, replies: &[Reply], usage: Usage) -> Value;
    /// Called once the request is queued.
    fn stream_start(&mut self, _: &Metadata, _: &mut EventStream) {}
    fn stream_update(&mut self, metadata: &Metadata, update: Update, stream: &mut EventStream);
    fn stream_end(
        &mut self,
        metadata: &Metadata,
        replies: &[Reply],
        outcome: Result<Usage, ApiError>,
        stream: &mut EventStream,
    );
    /// Called when nothing has been sent for a while.
    fn stream_keep_alive(&mut self, _: &Metadata, stream: &mut EventStream) {
        stream.0 += ":\n\n";
    }
}

pub struct Metadata {
    /// Unique to the response.
    pub id: String,
    /// In seconds since the Unix epoch.
    pub created: i64,
    pub model: String,
    pub fingerprint: String,
    pub prompt_tokens: usize,
}

/// What one token has done to a choice's reply.
pub struct Update<'a> {
    pub choice: usize,
    pub is_first: bool,
    /// The reply after the events.
    pub reply: &'a Reply,
    pub events: Vec<BlockEvent>,
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// Server-sent events that have yet to be sent.
#[derive(Default)]
pub struct EventStream(pub(super) String);

impl EventStream {
    pub fn data(&mut self, data: impl Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// An event that is named by its data's `type`.
    pub fn typed(&mut self, data: &Value) {
        let _ = writeln!(self.0, "event: {}", data["type"].as_str().unwrap_or_default());
        self.data(data);
    }
}
