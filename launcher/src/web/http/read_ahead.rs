//! Reads the start of a body before its handler runs, so a stalled client takes no place in a queue.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use hyper::body::{Frame, SizeHint};

use super::{ApiError, BodyDeadline};

/// Every connection may buffer this much.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// A handler may refuse a larger body unread.
const ALWAYS_ALLOWED_BYTES: u64 = 1 << 20;

pub async fn read_ahead(mut request: Request) -> Result<Request, ApiError> {
    // With `Expect`, the client wants the handler's decision before it sends anything.
    if request.headers().contains_key(EXPECT)
        || request.body().size_hint().lower() > ALWAYS_ALLOWED_BYTES
    {
        return Ok(request);
    }
    let (mut start, deadline) = (Vec::new(), BodyDeadline::from_now());
    while start.len() < READ_AHEAD_BYTES {
        let next = std::future::poll_fn(|context| Pin::new(request.body_mut()).poll_frame(context));
        match deadline.wait_for(next).await? {
            Some(frame) => start.extend_from_slice(&frame.into_data().unwrap_or_default()),
            None => return Ok(request.map(|_| start.into())),
        }
    }
    Ok(request.map(|rest| Body::new(PrefixedBody { start: start.into(), rest })))
}

struct PrefixedBody {
    start: Bytes,
    rest: Body,
}

impl HttpBody for PrefixedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match std::mem::take(&mut self.start) {
            start if start.is_empty() => Pin::new(&mut self.rest).poll_frame(context),
            start => Poll::Ready(Some(Ok(Frame::data(start)))),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.rest.size_hint().exact().map(|rest| rest + self.start.len() as u64);
        exact.map(SizeHint::with_exact).unwrap_or_default()
    }
}
