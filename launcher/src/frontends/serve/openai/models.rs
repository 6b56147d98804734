//! `/v1/models`. Anthropic's API has the same routes, so the answers have its keys too.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use chrono::DateTime;
use serde_json::{Value, json};

use crate::frontends::serve::state::{AppState, ServerState};
use crate::web::http;

pub async fn list(State(state): AppState) -> Response {
    let all = state.names.listed().map(|(name, index)| describe(&state, name, index));
    http::json(&json!({"object": "list", "data": all.collect::<Value>(), "has_more": false}))
}

pub async fn retrieve(
    State(state): AppState,
    name: Result<Path<String>, PathRejection>,
) -> Response {
    let name = name.map(|Path(name)| name).unwrap_or_default();
    let index = if state.names.count() == 1 { Ok(0) } else { state.names.position(&name) };
    index.map(|index| http::json(&describe(&state, state.names.name(index), index))).into_response()
}

fn describe(state: &ServerState, name: &str, index: usize) -> Value {
    let context = state.catalog.get().and_then(|catalog| catalog.context(index));
    json!({
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "crynux-launch",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": DateTime::from_timestamp(state.started, 0).map(|time| time.to_rfc3339()),
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}
