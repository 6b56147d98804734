//! Runs a chat or completion request, and responds with JSON or with server-sent events.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::choice::Delta;
use super::generation::{Event, Generation, Usage};
use super::random_u64;
use super::request::{GenerationRequest, ResponseMode};
use crate::frontends::serve::admission::admit;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::offload::offload;
use crate::frontends::serve::options::Limits;
use crate::frontends::serve::params::Params;
use crate::frontends::serve::state::{AppState, ServerState};
use crate::web::http::{self, ApiError};

/// Proxies close a stream that is silent for long, as a queued request's is.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// About what one log-probability takes in JSON.
const LOGPROB_BYTES: usize = 64;

/// How an endpoint reads its requests and writes its choices.
pub trait Endpoint: 'static {
    /// The request's kind on the status page.
    const KIND: &str;
    const ID_PREFIX: &str;
    /// The `object` of a whole response.
    const OBJECT: &str;
    /// The `object` of a streamed chunk.
    const CHUNK_OBJECT: &str;

    fn read(
        params: Params,
        catalog: &Catalog,
        limits: &Limits,
    ) -> Result<GenerationRequest, ApiError>;
    /// Writes a whole choice, without its index and finish reason. `id` is unique to the response.
    fn choice_json(choice: &Delta, id: &str) -> Value;
    /// Writes one streamed delta in the same way.
    fn delta_json(delta: &Delta, id: &str) -> Value;
}

/// The fields that every chunk of a response repeats.
struct ResponseMetadata {
    id: String,
    created: i64,
    model: String,
    fingerprint: String,
}

impl ResponseMetadata {
    fn new(model: String, fingerprint: String) -> Self {
        let id = format!("{:016x}", random_u64());
        Self { id, created: chrono::Utc::now().timestamp(), model, fingerprint }
    }

    fn envelope<E: Endpoint>(&self, object: &str, choices: Vec<Value>) -> Value {
        json!({
            "id": format!("{}-{}", E::ID_PREFIX, self.id),
            "object": object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        })
    }
}

/// The handler of a chat or completion route.
pub async fn generate<E: Endpoint>(
    State(state): AppState,
    http_request: Request,
) -> Result<Response, ApiError> {
    let submit = |body: &str, catalog: &Catalog, state: &ServerState| {
        let request = E::read(Params::of_body(body)?, catalog, &state.limits)?;
        let (served, response_mode) = (&request.served, request.response_mode);
        let metadata =
            ResponseMetadata::new(served.name.clone(), served.fingerprint(&state.engine));
        Ok((metadata, response_mode, Generation::submit(request, &state.engine)?))
    };
    let (permit, (metadata, response_mode, generation)) =
        admit(&state, http_request, submit).await?;
    let events = generation.spawn(permit, state.tracker.begin(&metadata.model, E::KIND));
    match response_mode {
        ResponseMode::Json => json_response::<E>(metadata, events).await,
        ResponseMode::Stream { include_usage } => {
            Ok(stream_response::<E>(metadata, events, include_usage))
        }
    }
}

async fn json_response<E: Endpoint>(
    metadata: ResponseMetadata,
    mut events: UnboundedReceiver<Event>,
) -> Result<Response, ApiError> {
    let mut choices = BTreeMap::<usize, Delta>::new();
    let token_usage = loop {
        match events.recv().await.unwrap_or_else(interrupted) {
            Event::Delta(delta) => choices.entry(delta.index).or_default().merge(delta),
            Event::Ended(outcome) => break outcome?,
        }
    };
    let tokens = choices.values().flat_map(|choice| choice.tokens.iter().flatten());
    let logprobs: usize = tokens.map(|token| 1 + token.top.len()).sum();
    let write = move || {
        let choices =
            choices.values().map(|choice| with_index(E::choice_json(choice, &metadata.id), choice));
        let mut body = metadata.envelope::<E>(E::OBJECT, choices.collect());
        body["usage"] = usage(token_usage);
        http::json(&body)
    };
    offload(logprobs * LOGPROB_BYTES, write).await
}

fn stream_response<E: Endpoint>(
    metadata: ResponseMetadata,
    events: UnboundedReceiver<Event>,
    include_usage: bool,
) -> Response {
    let next = move |state: Option<(ResponseMetadata, UnboundedReceiver<Event>)>| async move {
        let (metadata, mut events) = state?;
        let Ok(event) = tokio::time::timeout(KEEP_ALIVE, events.recv()).await else {
            return Some((Ok::<_, Infallible>(":\n\n".into()), Some((metadata, events))));
        };
        let event = event.unwrap_or_else(interrupted);
        let text = sse_events::<E>(&metadata, &event, include_usage);
        Some((Ok(text), matches!(event, Event::Delta(_)).then_some((metadata, events))))
    };
    let body = Body::from_stream(futures_util::stream::unfold(Some((metadata, events)), next));
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    // nginx would otherwise hold the chunks back.
    (headers, [("x-accel-buffering", "no")], body).into_response()
}

fn sse_events<E: Endpoint>(
    metadata: &ResponseMetadata,
    event: &Event,
    include_usage: bool,
) -> String {
    let chunk = |choices, token_usage: Value| {
        let mut chunk = metadata.envelope::<E>(E::CHUNK_OBJECT, choices);
        if include_usage {
            chunk["usage"] = token_usage;
        }
        format!("data: {chunk}\n\n")
    };
    match event {
        Event::Delta(delta) => {
            chunk(vec![with_index(E::delta_json(delta, &metadata.id), delta)], Value::Null)
        }
        Event::Ended(Ok(token_usage)) if include_usage => {
            chunk(Vec::new(), usage(*token_usage)) + "data: [DONE]\n\n"
        }
        Event::Ended(Ok(_)) => "data: [DONE]\n\n".into(),
        Event::Ended(Err(error)) => format!("data: {}\n\n", error.body()),
    }
}

fn with_index(mut choice: Value, delta: &Delta) -> Value {
    choice["index"] = delta.index.into();
    choice["finish_reason"] = delta.finish_reason.into();
    choice
}

fn usage(Usage { prompt_tokens, cached_tokens, completion_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": { "cached_tokens": cached_tokens },
    })
}

fn interrupted() -> Event {
    Event::Ended(Err(ApiError::internal("the server met an internal error, which its log shows")))
}
