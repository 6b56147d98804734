//! OpenAI's API. A route is a file or a folder here, and a line in [`routes`].

pub(super) mod chat;
mod choices;
mod completions;
mod images;
mod models;
mod responses;
mod tool_choice;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use super::generation::generate;
use super::state::ServerState;

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::ChatCompletions>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/images/generations", post(images::generate))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
}
