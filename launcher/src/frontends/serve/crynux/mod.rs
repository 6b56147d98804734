//! Crynux's tasks over HTTP.

mod tasks;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;

use super::state::ServerState;

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new().route("/v1/tasks", post(tasks::run))
}
