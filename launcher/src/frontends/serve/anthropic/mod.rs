//! Anthropic's API: `request` reads a conversation, and `messages` writes the reply to it.

mod history;
mod messages;
mod request;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use serde_json::{Value, json};

use super::catalog::ServedLlm;
use super::generation::{encode_conversation, generate};
use super::params::Params;
use super::state::ServerState;
use super::{Limits, without_job};
use crate::web::http::ApiError;

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/v1/messages", post(generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", without_job::route(count_tokens))
}

fn count_tokens(
    mut params: Params,
    served: &ServedLlm,
    limits: &Limits,
) -> Result<Value, ApiError> {
    let chat = encode_conversation(request::read(&mut params)?, request::NAMES, served, limits)?;
    Ok(json!({"input_tokens": chat.prompt.tokens.len()}))
}
