//! The steps that every request for work takes before its API reads it.

mod body;
mod json_size;
mod queue;

use std::sync::Arc;

use axum::extract::Request;

use self::body::RequestBody;
pub use self::queue::{Permit, RequestQueue};
use super::catalog::Catalog;
use super::offload::offload;
use super::state::ServerState;
use crate::web::http::ApiError;

/// Takes a place in the queue, reads the body, and runs `submit` where it may block.
pub async fn admit<T: Send + 'static>(
    state: &Arc<ServerState>,
    request: Request,
    submit: impl FnOnce(&str, &Catalog, &ServerState) -> Result<T, ApiError> + Send + 'static,
) -> Result<(Permit, T), ApiError> {
    let mut body = RequestBody::of(request);
    let admitted = async {
        let permit = state.queue.try_acquire()?;
        let text = permit.unless_aborted(body.read(&state.limits, &permit)).await??;
        permit.unless_aborted(state.catalog.wait()).await?;
        let (state, bytes) = (state.clone(), text.len());
        // The work holds the permit, so that a client cannot pile up work by disconnecting.
        let work = move || {
            json_size::check(&text)?;
            let catalog = state.catalog.get().expect("it was waited for");
            submit(&text, catalog, &state).map(|submitted| (permit, submitted))
        };
        offload(bytes, work).await?
    };
    let outcome = admitted.await;
    if let Err(error) = &outcome {
        state.tracker.refused(error.status.as_u16());
        body.discard().await;
    }
    outcome
}
