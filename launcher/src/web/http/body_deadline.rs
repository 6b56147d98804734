//! Timeouts for a request's body, since a slow one holds a connection or a place in a queue.

use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::ApiError;

const TIMEOUT: Duration = Duration::from_secs(60);
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct BodyDeadline(Instant);

impl BodyDeadline {
    pub fn from_now() -> Self {
        Self(Instant::now() + TIMEOUT)
    }

    /// The body's next part, or `None` at its end.
    pub async fn wait_for<T>(
        &self,
        next: impl Future<Output = Option<Result<T, axum::Error>>>,
    ) -> Result<Option<T>, ApiError> {
        let refuse = |status, why: &str| ApiError::new(status, "invalid_body", why);
        let part = timeout_at(self.0.min(Instant::now() + STALL_TIMEOUT), next)
            .await
            .map_err(|_| refuse(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"))?;
        part.transpose().map_err(|error| {
            refuse(StatusCode::BAD_REQUEST, &format!("the body is cut short: {error}"))
        })
    }
}
