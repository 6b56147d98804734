//! The routes of the status page, its JSON, the probes and the metrics.

use axum::Router;
use axum::extract::State as Extract;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;

use super::snapshot::State;
use super::{StatusTracker, metrics};

/// Only our own files run, and Trusted Types turn any attempt to write markup into an error.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

macro_rules! asset {
    ($name:literal, $type:expr) => {
        (concat!("/assets/", $name), $type, include_str!(concat!("page/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    asset!("icon.svg", "image/svg+xml"),
    asset!("chat.css", STYLE),
    asset!("markdown.css", STYLE),
    asset!("page.css", STYLE),
    asset!("panels.css", STYLE),
    asset!("activity.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("chat.js", SCRIPT),
    asset!("clipboard.js", SCRIPT),
    asset!("conversation.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("fault.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("formula.js", SCRIPT),
    asset!("generate.js", SCRIPT),
    asset!("inline.js", SCRIPT),
    asset!("key.js", SCRIPT),
    asset!("machine.js", SCRIPT),
    asset!("main.js", SCRIPT),
    asset!("markdown.js", SCRIPT),
    asset!("plan.js", SCRIPT),
    asset!("routing.js", SCRIPT),
    asset!("scroll.js", SCRIPT),
    asset!("tasks.js", SCRIPT),
    asset!("turn.js", SCRIPT),
];

pub fn routes(tracker: StatusTracker) -> Router {
    let live = Router::new()
        .route("/status", get(status))
        .route("/health", get(health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(tracker);
    FILES.iter().fold(live, |router, &(path, content_type, body)| {
        router.route(path, get(move || async move { reply(content_type, body) }))
    })
}

async fn status(Extract(tracker): Extract<StatusTracker>) -> Response {
    blocking(move || reply(JSON, json!(tracker.snapshot()).to_string())).await
}

async fn metrics(Extract(tracker): Extract<StatusTracker>) -> Response {
    blocking(move || reply(metrics::CONTENT_TYPE, metrics::render(&tracker.snapshot()))).await
}

/// Fails only where starting the process again is the cure.
async fn health(Extract(tracker): Extract<StatusTracker>) -> Response {
    probe(tracker, |state| state != State::Halted).await
}

async fn ready(Extract(tracker): Extract<StatusTracker>) -> Response {
    probe(tracker, State::is_ready).await
}

/// Probes need no key, so they reveal only the state.
async fn probe(tracker: StatusTracker, passes: fn(State) -> bool) -> Response {
    blocking(move || {
        let state = tracker.state();
        let code = if passes(state) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (code, reply(JSON, json!({"state": state}).to_string())).into_response()
    })
    .await
}

async fn blocking(handler: impl FnOnce() -> Response + Send + 'static) -> Response {
    let response = tokio::task::spawn_blocking(handler).await;
    response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

fn reply(content_type: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, body).into_response()
}
