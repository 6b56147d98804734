//! JSON responses, and errors in OpenAI's shape or Anthropic's.

use std::fmt::Display;

use axum::extract::Request;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// OpenAI's and Anthropic's clients obey this header.
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub fn json(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The parameter at fault.
    pub param: Option<String>,
    /// Whether clients are told not to retry, which they otherwise do after a server error.
    pub is_final: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), param: None, is_final: false }
    }

    /// `problem` follows the parameter's name, as in "must be a number".
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param} {problem}"))
            .about(param)
    }

    pub fn unsupported(param: &str, problem: impl Display) -> Self {
        Self { code: "unsupported_parameter", ..Self::invalid(param, problem) }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code looks for these words, and then compacts its history.
        let words =
            if self.code == "context_length_exceeded" { "prompt is too long: " } else { "" };
        let message = format!("{words}{}", self.message);
        let error = json!({"type": kind, "message": message, "details": {"error_code": self.code}});
        json!({"type": "error", "error": error})
    }
}

/// Gives an error Anthropic's shape if the request is for that API, whichever layer has refused it.
pub async fn reshape_for_anthropic(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get::<ApiError>().filter(|_| is_anthropic) {
        *response.body_mut() = error.anthropic_body().to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    response
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json(&self.body())).into_response();
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.status {
            _ if self.is_final => (SHOULD_RETRY, "false"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
