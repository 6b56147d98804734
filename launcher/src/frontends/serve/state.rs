//! What every request's handler shares.

use std::sync::Arc;

use axum::extract::State;
use tokio::sync::SetOnce;

use super::Limits;
use super::admission::RequestQueue;
use super::catalog::{Catalog, ModelNames};
use crate::engine::Engine;
use crate::web::status::StatusTracker;

pub type AppState = State<Arc<ServerState>>;

pub struct ServerState {
    pub queue: RequestQueue,
    /// Set once the models are fetched and planned. Requests wait for that.
    pub catalog: SetOnce<Catalog>,
    pub names: ModelNames,
    pub limits: Limits,
    pub engine: Engine,
    pub tracker: StatusTracker,
    /// In seconds since the Unix epoch.
    pub started: i64,
}
