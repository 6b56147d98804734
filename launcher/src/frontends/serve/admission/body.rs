//! Reads a request's body, within limits of size and time.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_ENCODING, EXPECT};
use futures_util::StreamExt;
use tokio::time::timeout;

use super::Permit;
use crate::frontends::serve::Limits;
use crate::util::text_file;
use crate::web::http::{ApiError, BodyDeadline};

/// How long a body that will not be used is still read.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RequestBody {
    data: BodyDataStream,
    content_length: u64,
    is_compressed: bool,
    /// Whether the client waits for `100 Continue`, which the first read sends.
    expects_continue: bool,
}

impl RequestBody {
    pub fn of(request: Request) -> Self {
        let (head, body) = request.into_parts();
        Self {
            content_length: body.size_hint().lower(),
            data: body.into_data_stream(),
            is_compressed: head.headers.get(CONTENT_ENCODING).is_some_and(|it| it != "identity"),
            expects_continue: head.headers.contains_key(EXPECT),
        }
    }

    pub async fn read(&mut self, limits: &Limits, permit: &Permit) -> Result<String, ApiError> {
        let refuse = |status, why: String| ApiError::new(status, "invalid_body", why);
        if self.is_compressed {
            let why = "Content-Encoding is not supported; send the body as it is";
            return Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, why.into()));
        }
        let (mut bytes, deadline) = (Vec::new(), BodyDeadline::from_now());
        loop {
            if self.content_length.max(bytes.len() as u64) > limits.max_body_bytes() as u64 {
                let why = format!("the body is over {} MiB (--max-body-mib)", limits.max_body_mib);
                return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, why));
            }
            self.expects_continue = false;
            let Some(data) = deadline.wait_for(self.data.next()).await? else { break };
            permit.reserve(data.len())?;
            bytes.extend_from_slice(&data);
        }
        // curl sends a file as it was saved, which on Windows may be with a byte-order mark.
        text_file::decode(bytes).map_err(|error| {
            refuse(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))
        })
    }

    /// A client that is still sending would otherwise see a reset, and not the refusal.
    pub async fn discard(mut self) {
        if !self.expects_continue {
            let rest = async { while let Some(Ok(_)) = self.data.next().await {} };
            let _ = timeout(DISCARD_TIMEOUT, rest).await;
        }
    }
}
