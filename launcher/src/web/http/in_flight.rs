//! Keeps a connection open while its request is in hand, and bounds how many can be kept so.
//!
//! A request for work is in hand from the start of its body until its answer is written. Any other
//! request, and one that is refused, is in hand only while its handler runs.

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
use super::connections::{Activity, InHand};
use super::read_ahead::read_ahead;

/// A third of the connections is never taken by work, so a probe always finds one to replace.
pub fn places_for_work(connections: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(connections * 2 / 3))
}

pub async fn track(
    State(places): State<Arc<Semaphore>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let activity = request.extensions().get::<Activity>().expect("the connection has added it");
    let (activity, arrived) = (activity.clone(), activity.begin());
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    // Until its body comes it counts as idle, from now.
    drop(arrived);
    let request = read_ahead(request).await?;
    let in_flight = activity.begin();
    let place = places.try_acquire_owned().map_err(|_| {
        let why = "too many connections are sending requests or reading answers; try again";
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why)
    })?;
    let response = next.run(request).await;
    if !response.status().is_success() {
        return Ok(response);
    }
    let work = Arc::new(Work { _in_hand: in_flight, _place: place });
    Ok(response.map(|content| Body::new(Held { content, work })))
}

struct Work {
    _in_hand: InHand,
    _place: OwnedSemaphorePermit,
}

/// An answer's body, or a piece of it. hyper drops the body early, but a piece once it is written.
struct Held<T> {
    content: T,
    work: Arc<Work>,
}

impl AsRef<[u8]> for Held<Bytes> {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl HttpBody for Held<Body> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let polled = Pin::new(&mut self.content).poll_frame(context);
        let hold = |content| Bytes::from_owner(Held::<Bytes> { content, work: self.work.clone() });
        polled.map_ok(|frame| frame.map_data(hold))
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}
