//! OpenAI's API. A route is a file here and a line in [`routes`].
//!
//! `chat` and `completions` each read a `request`. Its `generation` runs on the engine, a `choice`
//! turns each row's tokens into deltas, and `response` sends those as JSON or as a stream.

mod chat;
mod choice;
mod completions;
mod generation;
mod images;
mod messages;
mod models;
mod request;
mod response;
mod sampling;
mod tool_format;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use super::state::ServerState;

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/v1/chat/completions", post(response::generate::<chat::Chat>))
        .route("/v1/completions", post(response::generate::<completions::Completions>))
        .route("/v1/images/generations", post(images::generate))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
}

fn random_u64() -> u64 {
    RandomState::new().hash_one(())
}
