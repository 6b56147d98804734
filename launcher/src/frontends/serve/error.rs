//! The HTTP statuses and codes of the engine's errors.

use axum::http::StatusCode;

use crate::engine::EngineError;
use crate::web::http::ApiError;

pub fn context_length_exceeded(why: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why)
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        use EngineError::*;
        let (status, code) = match error {
            PromptTooLong { .. } | OverCapacity { .. } | CacheFull { .. } => {
                return context_length_exceeded(error.to_string());
            }
            EmptyPrompt
            | NothingToGenerate
            | UnknownToken { .. }
            | UnknownBiasToken { .. }
            | AllTokensBanned
            | Grammar(_)
            | Images(_)
            | ImageDecoding(_)
            | InvariantBeams
            | TooManyStates { .. }
            | TooManyBeams { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            QueueFull(_) => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Halted(_) | Stopped => (StatusCode::SERVICE_UNAVAILABLE, "engine_halted"),
            MachineLost(_) => (StatusCode::SERVICE_UNAVAILABLE, "machine_lost"),
            FilesChanged(_) => (StatusCode::SERVICE_UNAVAILABLE, "model_changed"),
            OutOfMemory(_) => (StatusCode::INTERNAL_SERVER_ERROR, "out_of_memory"),
            InvalidBeams | ImageNotFinite | NotFinite | RepeatedCrash(_) | Diverged(_)
            | Refused(_) => (StatusCode::INTERNAL_SERVER_ERROR, "task_failed"),
        };
        // Such a task has failed even when it ran alone, so a retry would only delay the others.
        let is_final = matches!(error, OutOfMemory(_) | RepeatedCrash(_));
        Self { is_final, ..Self::new(status, code, error) }
    }
}
