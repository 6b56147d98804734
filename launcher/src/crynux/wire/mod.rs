//! What a node and its worker tell each other: variables at the start, then frames on a WebSocket.
//!
//! Each parsed frame keeps its text, so that it can be relayed with the fields that we do not know.

mod handshake;
mod reply;
pub mod socket;
mod task;
mod variables;

use serde::de::DeserializeOwned;

pub use handshake::{Hello, Role, Welcome};
pub use reply::{Outcome, Reply, final_exception};
pub use task::{ImageModelName, Inference, ModelFile, TaskFrame, TaskKind};
pub use variables::{LOG_BACKUPS, LOG_MAX_BYTES, VariableError, Variables};

/// The message never quotes the frame, which may hold a task's text.
#[derive(Debug, thiserror::Error)]
#[error("a malformed {0} frame ({1})")]
pub struct MalformedFrame(&'static str, String);

fn parse<T: DeserializeOwned>(kind: &'static str, text: &str) -> Result<T, MalformedFrame> {
    serde_json::from_str(text).map_err(|error| {
        let fault = if error.is_data() { "a missing or wrong field" } else { "broken JSON" };
        MalformedFrame(
            kind,
            format!("{fault} at column {} of {} bytes", error.column(), text.len()),
        )
    })
}
