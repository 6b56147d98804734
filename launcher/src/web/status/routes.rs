//! The board over HTTP.

use axum::Router;
use axum::extract::State as Extract;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;

use super::snapshot::State;
use super::{Board, metrics};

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
    asset!("page.css", STYLE),
    asset!("panels.css", STYLE),
    asset!("api.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("machine.js", SCRIPT),
    asset!("main.js", SCRIPT),
    asset!("plan.js", SCRIPT),
    asset!("tasks.js", SCRIPT),
    asset!("try.js", SCRIPT),
];

pub fn routes(board: Board) -> Router {
    let live = Router::new()
        .route("/status", get(status))
        .route("/health", get(health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(board);
    FILES.iter().fold(live, |router, &(path, content_type, body)| {
        router.route(path, get(move || async move { reply(content_type, body) }))
    })
}

async fn status(Extract(board): Extract<Board>) -> Response {
    blocking(move || reply(JSON, json!(board.snapshot()).to_string())).await
}

async fn metrics(Extract(board): Extract<Board>) -> Response {
    blocking(move || reply(metrics::CONTENT_TYPE, metrics::render(&board.snapshot()))).await
}

/// Fails only where starting the process again is the cure.
async fn health(Extract(board): Extract<Board>) -> Response {
    probe(board, |state| state != State::Halted).await
}

async fn ready(Extract(board): Extract<Board>) -> Response {
    probe(board, State::is_ready).await
}

/// Probes need no key, so they tell one word.
async fn probe(board: Board, passes: fn(State) -> bool) -> Response {
    blocking(move || {
        let state = board.state();
        let code = if passes(state) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (code, reply(JSON, json!({"state": state}).to_string())).into_response()
    })
    .await
}

async fn blocking(answer: impl FnOnce() -> Response + Send + 'static) -> Response {
    let answered = tokio::task::spawn_blocking(answer).await;
    answered.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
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
