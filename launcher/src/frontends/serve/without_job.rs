//! Routes that need a language model's tokenizer, and run no job.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::routing::{MethodRouter, post};
use serde_json::Value;

use super::Limits;
use super::admission::admit;
use super::catalog::ServedLlm;
use super::params::Params;
use super::state::{AppState, ServerState};
use crate::web::http::{self, ApiError, RequestLog};

type Answer = fn(Params, &ServedLlm, &Limits) -> Result<Value, ApiError>;

pub fn route(answer: Answer) -> MethodRouter<Arc<ServerState>> {
    post(
        move |State(state): AppState, Extension(log): Extension<RequestLog>, request: Request| async move {
            let admitted = admit(&state, request, move |body, catalog, state| {
                let mut params = Params::of_body(body)?;
                let served = catalog.find_requested(&mut params, &log)?;
                Ok(http::json(&answer(params, &served, &state.limits)?))
            });
            admitted.await.map(|(_, response)| response)
        },
    )
}
