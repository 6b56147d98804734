//! Sends a generation back, whole or as server-sent events.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::choice::Delta;
use super::generation::{Event, Usage};
use super::request::{self, Order};
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::offload::offload;
use crate::frontends::serve::options::Limits;
use crate::frontends::serve::params::Params;
use crate::web::http::{self, ApiError};

/// Proxies close a stream that is silent for long, as one in the queue is.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// About what one log-probability takes in JSON.
const SCORE_BYTES: usize = 64;

/// An endpoint's way to ask and to be answered.
pub trait Dialect: 'static {
    /// For the status page.
    const KIND: &str;
    const ID_PREFIX: &str;
    /// The `object` of an answer, and of a part of one.
    const WHOLE: &str;
    const CHUNK: &str;

    fn read(params: Params, catalog: &Catalog, limits: &Limits) -> Result<Order, ApiError>;
    /// A choice, without its index and finish reason. `id` is unique to the answer.
    fn whole(all: &Delta, id: &str) -> Value;
    fn chunk(part: &Delta, id: &str) -> Value;
}

/// What every part of an answer repeats.
pub struct Heading {
    id: String,
    created: i64,
    pub model: String,
    fingerprint: String,
}

impl Heading {
    pub fn new(model: String, fingerprint: String) -> Self {
        let id = format!("{:016x}", request::random());
        Self { id, created: chrono::Utc::now().timestamp(), model, fingerprint }
    }

    fn around<D: Dialect>(&self, object: &str, choices: Vec<Value>) -> Value {
        json!({
            "id": format!("{}-{}", D::ID_PREFIX, self.id),
            "object": object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        })
    }
}

pub async fn whole<D: Dialect>(
    heading: Heading,
    mut events: UnboundedReceiver<Event>,
) -> Result<Response, ApiError> {
    let mut choices = BTreeMap::<usize, Delta>::new();
    let used = loop {
        match events.recv().await.unwrap_or_else(broken_off) {
            Event::Gained(delta) => choices.entry(delta.index).or_default().absorb(delta),
            Event::Ended(outcome) => break outcome?,
        }
    };
    let tokens = choices.values().flat_map(|all| all.tokens.iter().flatten());
    let scores: usize = tokens.map(|token| 1 + token.likeliest.len()).sum();
    let write = move || {
        let choices = choices.values().map(|all| numbered(D::whole(all, &heading.id), all));
        let mut answer = heading.around::<D>(D::WHOLE, choices.collect());
        answer["usage"] = usage(used);
        http::json(&answer)
    };
    offload(scores * SCORE_BYTES, write).await
}

pub fn stream<D: Dialect>(
    heading: Heading,
    events: UnboundedReceiver<Event>,
    with_usage: bool,
) -> Response {
    let next = move |state: Option<(Heading, UnboundedReceiver<Event>)>| async move {
        let (heading, mut events) = state?;
        let Ok(event) = tokio::time::timeout(KEEP_ALIVE, events.recv()).await else {
            return Some((Ok::<_, Infallible>(":\n\n".into()), Some((heading, events))));
        };
        let event = event.unwrap_or_else(broken_off);
        let text = frames::<D>(&heading, &event, with_usage);
        Some((Ok(text), matches!(event, Event::Gained(_)).then_some((heading, events))))
    };
    let body = Body::from_stream(futures_util::stream::unfold(Some((heading, events)), next));
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    // nginx would otherwise hold the chunks back.
    (headers, [("x-accel-buffering", "no")], body).into_response()
}

fn frames<D: Dialect>(heading: &Heading, event: &Event, with_usage: bool) -> String {
    let chunk = |choices, used: Value| {
        let mut chunk = heading.around::<D>(D::CHUNK, choices);
        if with_usage {
            chunk["usage"] = used;
        }
        format!("data: {chunk}\n\n")
    };
    match event {
        Event::Gained(part) => {
            chunk(vec![numbered(D::chunk(part, &heading.id), part)], Value::Null)
        }
        Event::Ended(Ok(used)) if with_usage => {
            chunk(Vec::new(), usage(*used)) + "data: [DONE]\n\n"
        }
        Event::Ended(Ok(_)) => "data: [DONE]\n\n".into(),
        Event::Ended(Err(error)) => format!("data: {}\n\n", error.body()),
    }
}

fn numbered(mut choice: Value, delta: &Delta) -> Value {
    choice["index"] = delta.index.into();
    choice["finish_reason"] = delta.finish_reason.into();
    choice
}

fn usage(Usage { prompt_tokens, completion_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    })
}

fn broken_off() -> Event {
    Event::Ended(Err(ApiError::internal("the server met an internal error, which its log shows")))
}
