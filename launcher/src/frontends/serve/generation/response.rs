//! Runs a request, and responds with JSON or with server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;

use super::choice::Delta;
use super::tasks::{Event, Generation};
use super::{Endpoint, EventStream, Metadata, Reply, Update, request};
use crate::frontends::serve::admission::admit;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::offload::offload;
use crate::frontends::serve::params::Params;
use crate::frontends::serve::state::{AppState, ServerState};
use crate::util::random_u64;
use crate::web::http::{self, ApiError, RequestLog};

/// Proxies close a stream that is silent for long, as a queued request's is.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// About what one log-probability takes in JSON.
const LOGPROB_BYTES: usize = 64;

struct Responder<E> {
    endpoint: E,
    metadata: Metadata,
    replies: Vec<Reply>,
    events: UnboundedReceiver<Event>,
}

/// The handler of an endpoint's route.
pub async fn generate<E: Endpoint>(
    State(state): AppState,
    Extension(log): Extension<RequestLog>,
    request: Request,
) -> Result<Response, ApiError> {
    let submit = {
        let log = log.clone();
        move |body: &str, catalog: &Catalog, state: &ServerState| {
            submit::<E>(body, catalog, state, &log)
        }
    };
    let (permit, (endpoint, metadata, is_streamed, generation)) =
        admit(&state, request, submit).await?;
    let events = generation.spawn(permit, state.tracker.begin(&metadata.model, E::KIND), log);
    let responder = Responder { endpoint, metadata, replies: Vec::new(), events };
    match is_streamed {
        true => Ok(responder.stream()),
        false => responder.whole().await,
    }
}

fn submit<E: Endpoint>(
    body: &str,
    catalog: &Catalog,
    state: &ServerState,
    log: &RequestLog,
) -> Result<(E, Metadata, bool, Generation), ApiError> {
    let mut params = Params::of_body(body)?;
    let served = catalog.find_requested(&mut params, log)?;
    let (endpoint, input, generation_params) = E::read(&mut params)?;
    params.finish_and_log(log)?;
    let jobs = request::prepare(input, &generation_params, &served, &state.limits)?;
    let fingerprint = served.fingerprint(&state.engine);
    let generation = Generation::submit(jobs, &generation_params, &served.llm, &state.engine)?;
    let metadata = Metadata {
        id: format!("{:016x}", random_u64()),
        created: chrono::Utc::now().timestamp(),
        model: served.name.clone(),
        fingerprint,
        prompt_tokens: generation.usage().prompt_tokens,
    };
    Ok((endpoint, metadata, generation_params.is_streamed, generation))
}

impl<E: Endpoint> Responder<E> {
    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut logprobs = 0;
        let usage = loop {
            match self.next_event().await {
                Event::Delta(delta) => {
                    let reply = reply_of(&mut self.replies, &delta);
                    reply.push(delta.parts, delta.finish_reason);
                    if let Some(tokens) = delta.logprobs {
                        logprobs += tokens.iter().map(|it| 1 + it.top.len()).sum::<usize>();
                        reply.logprobs.get_or_insert_default().extend(tokens);
                    }
                }
                Event::Ended(outcome) => break outcome?,
            }
        };
        self.replies.iter_mut().for_each(Reply::drop_broken_calls);
        let write = move || http::json(&self.endpoint.whole(&self.metadata, &self.replies, usage));
        offload(logprobs * LOGPROB_BYTES, write).await
    }

    fn stream(mut self) -> Response {
        let mut first = EventStream::default();
        self.endpoint.stream_start(&self.metadata, &mut first);
        let rest = stream::unfold(Some(self), |responder| async move {
            let (mut responder, mut text) = (responder?, EventStream::default());
            let has_ended = responder.write_next(&mut text).await;
            Some((text, (!has_ended).then_some(responder)))
        });
        let chunks = stream::iter([first]).chain(rest).map(|text| Ok::<_, Infallible>(text.0));
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
        // nginx would otherwise hold the chunks back.
        (headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response()
    }

    /// Returns whether the stream has ended.
    async fn write_next(&mut self, stream: &mut EventStream) -> bool {
        match tokio::time::timeout(KEEP_ALIVE, self.next_event()).await {
            Err(_) => self.endpoint.stream_keep_alive(&self.metadata, stream),
            Ok(Event::Delta(delta)) => {
                let reply = reply_of(&mut self.replies, &delta);
                let Delta { choice, is_first, parts, logprobs, finish_reason } = delta;
                let events = reply.push(parts, finish_reason);
                let update = Update { choice, is_first, reply, events, logprobs };
                self.endpoint.stream_update(&self.metadata, update, stream);
            }
            Ok(Event::Ended(outcome)) => {
                self.endpoint.stream_end(&self.metadata, &self.replies, outcome, stream);
                return true;
            }
        }
        false
    }

    async fn next_event(&mut self) -> Event {
        let why = "the server met an internal error, which its log shows";
        self.events.recv().await.unwrap_or_else(|| Event::Ended(Err(ApiError::internal(why))))
    }
}

fn reply_of<'a>(replies: &'a mut Vec<Reply>, delta: &Delta) -> &'a mut Reply {
    replies.resize_with(replies.len().max(delta.choice + 1), Reply::default);
    &mut replies[delta.choice]
}
