//! `/v1/models`.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::frontends::serve::catalog;
use crate::frontends::serve::state::{AppState, ServerState};
use crate::web::http;

pub async fn list(State(state): AppState) -> Response {
    let all = (0..state.models.len()).map(|index| describe(&state, index));
    http::json(&json!({"object": "list", "data": all.collect::<Value>()}))
}

pub async fn retrieve(
    State(state): AppState,
    name: Result<Path<String>, PathRejection>,
) -> Response {
    let name = name.map(|Path(name)| name).unwrap_or_default();
    let index = catalog::position(&state.models, &name);
    index.map(|index| http::json(&describe(&state, index))).into_response()
}

fn describe(state: &ServerState, index: usize) -> Value {
    json!({
        "id": state.models[index],
        "object": "model",
        "created": state.started,
        "owned_by": "crynux-launch",
        "max_model_len": state.catalog.get().and_then(|catalog| catalog.context(index)),
    })
}
