//! Why a request to the server failed, and why that ends the benchmark.

use std::io;
use std::time::Duration;

use serde_json::Value;
use ureq::http::StatusCode;

use super::ApiUrl;

const MAX_QUOTED_CHARS: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ServeBenchError {
    #[error("{url}/chat/completions: {cause}")]
    Chat { url: ApiUrl, cause: RequestError },
    #[error("{url}/models: {cause}")]
    Models { url: ApiUrl, cause: RequestError },
    #[error("{0}/models lists no model; name one with --model")]
    NoModel(ApiUrl),
    #[error("{failed} of {sent} requests failed, {count} of them because {cause}")]
    Failures { failed: usize, sent: usize, count: usize, cause: RequestError },
    #[error("cannot start a thread for each of the --clients: {0}")]
    Threads(io::Error),
}

impl ServeBenchError {
    pub fn is_about_the_key(&self) -> bool {
        let (Self::Chat { cause, .. } | Self::Models { cause, .. } | Self::Failures { cause, .. }) =
            self
        else {
            return false;
        };
        matches!(cause, RequestError::Refused { status: StatusCode::UNAUTHORIZED, .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum RequestError {
    #[error("the connection failed: {0}; check that a server is running at --url")]
    Connection(String),
    #[error("the answer was not complete after {} s (--timeout)", .0.as_secs_f64())]
    Timeout(Duration),
    #[error("the server answered {status}: {message}{}", advice(*status))]
    Refused { status: StatusCode, message: String },
    #[error("the server answered with {0}, which is not OpenAI's API; check --url")]
    NotTheApi(String),
    #[error("the server does not stream its answers")]
    NotStreamed,
    #[error("the stream broke: {0}")]
    Broken(String),
    #[error("the stream ended with an error: {0}")]
    Reported(String),
}

impl RequestError {
    /// Whether the server may be refusing a parameter that it does not know.
    pub(super) fn is_bad_request(&self) -> bool {
        matches!(self, Self::Refused { status, .. } if matches!(status.as_u16(), 400 | 422))
    }
}

fn advice(status: StatusCode) -> &'static str {
    match status.as_u16() {
        300..=399 | 404 | 405 => "; check --url and --model",
        401 => "; give its key with --api-key, CRYNUX_LAUNCH_API_KEY or --api-key-file",
        429 => "; use fewer --clients, or raise the server's limit",
        _ => "",
    }
}

/// The message in an error's body, wherever this kind of server puts it.
pub(super) fn server_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail"];
    match places.iter().find_map(|place| json.pointer(place)?.as_str()).unwrap_or(body).trim() {
        "" => "no message".into(),
        message => printable(message),
    }
}

/// A server's text as one short line that cannot control a terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARS).map(|it| if it.is_control() { ' ' } else { it }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_is_found_in_each_kind_of_body() {
        for body in [
            r#"{"error": {"message": "too long"}}"#,
            r#"{"error": "too long"}"#,
            r#"{"object": "error", "message": "too long"}"#,
            r#"{"detail": "too long"}"#,
            "too\x1blong\n",
        ] {
            assert_eq!(server_message(body), "too long", "{body}");
        }
        assert_eq!(server_message(&"é".repeat(1000)).chars().count(), MAX_QUOTED_CHARS);
    }
}
