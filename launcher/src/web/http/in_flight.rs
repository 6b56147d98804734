//! Keeps a connection open while its request is in flight, and limits how many such there are.
//!
//! A request for work (a POST) is in flight from the start of its body until its response is
//! written. Any other request, and one that is refused, is in flight only while its handler runs.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ApiError;
use super::connections::{ConnectionActivity, InFlight};
use super::read_ahead::read_ahead;

/// A third of the connections is never taken by work, so a probe always finds one to replace.
pub fn work_limit(connections: usize) -> usize {
    connections * 2 / 3
}

pub async fn track(
    State(permits): State<Arc<Semaphore>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let activity =
        request.extensions().get::<ConnectionActivity>().expect("the connection has added it");
    let (activity, arrived) = (activity.clone(), activity.begin());
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    // The connection counts as idle from now until the body arrives.
    drop(arrived);
    let request = read_ahead(request).await?;
    let in_flight = activity.begin();
    let permit = permits.try_acquire_owned().map_err(|_| {
        let why = "too many connections are sending requests or reading answers; try again";
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why)
    })?;
    let response = next.run(request).await;
    if !response.status().is_success() {
        return Ok(response);
    }
    let work = Arc::new(WorkPermit { _in_flight: in_flight, _permit: permit });
    Ok(response.map(|content| Body::new(WithPermit { content, work })))
}

struct WorkPermit {
    _in_flight: InFlight,
    _permit: OwnedSemaphorePermit,
}

/// A response's body, or a chunk of it. hyper drops the body early, but a chunk only once written.
struct WithPermit<T> {
    content: T,
    work: Arc<WorkPermit>,
}

impl AsRef<[u8]> for WithPermit<Bytes> {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl HttpBody for WithPermit<Body> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let polled = Pin::new(&mut self.content).poll_frame(context);
        let hold =
            |content| Bytes::from_owner(WithPermit::<Bytes> { content, work: self.work.clone() });
        polled.map_ok(|frame| frame.map_data(hold))
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}
