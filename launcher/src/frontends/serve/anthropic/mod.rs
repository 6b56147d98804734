//! Anthropic's API: `request` reads a conversation, and `messages` writes the reply to it.

mod history;
mod messages;
mod request;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use serde_json::json;

use super::admission::admit;
use super::generation::{encode_conversation, generate};
use super::params::Params;
use super::state::{AppState, ServerState};
use crate::web::http::{self, ApiError, RequestLog};

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/v1/messages", post(generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

async fn count_tokens(
    State(state): AppState,
    Extension(log): Extension<RequestLog>,
    request: Request,
) -> Result<Response, ApiError> {
    let admitted = admit(&state, request, move |body, catalog, state| {
        let mut params = Params::of_body(body)?;
        let served = catalog.find_requested(&mut params, &log)?;
        let conversation = request::read(&mut params)?;
        let chat = encode_conversation(conversation, request::NAMES, &served, &state.limits)?;
        Ok(http::json(&json!({"input_tokens": chat.prompt.tokens.len()})))
    });
    Ok(admitted.await?.1)
}
