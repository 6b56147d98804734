//! One log line for each request for work. It never holds the request's text or an error's
//! message, which may quote that text.

use std::fmt::{Display, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;

use super::ApiError;

const MAX_PATH_CHARS: usize = 64;

/// Handlers find it among a request's extensions. The line is written when the last clone is dropped,
/// so a stream's is written at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    request: String,
    started: Instant,
    status: Option<StatusCode>,
    details: String,
    is_cancelled: bool,
    error: Option<String>,
}

impl RequestLog {
    pub fn started(&self) -> Instant {
        self.line().started
    }

    pub fn add(&self, detail: impl Display) {
        let _ = write!(self.line().details, ", {detail}");
    }

    pub fn cancelled(&self) {
        self.line().is_cancelled = true;
    }

    pub fn failed(&self, error: &ApiError) {
        let param = error.param.as_ref().map(|param| format!(" ({})", param.escape_debug()));
        self.line().error = Some(format!("{}{}", error.code, param.unwrap_or_default()));
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Self { request, started, details, .. } = &*self;
        let outcome = match self.status.filter(|_| !self.is_cancelled) {
            Some(status) => status.as_u16().to_string(),
            None => "cancelled".into(),
        };
        let error = self.error.as_ref().map(|error| format!(" {error}")).unwrap_or_default();
        let seconds = started.elapsed().as_secs_f64();
        tracing::info!("{request}: {outcome}{error} after {seconds:.2} s{details}");
    }
}

/// Probes and the status page's polls would drown the rest, so only a POST is logged.
pub async fn record(mut request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    let path = request.uri().path().escape_debug().take(MAX_PATH_CHARS);
    let log = RequestLog(Arc::new(Mutex::new(Line {
        request: format!("{} {}", request.method(), String::from_iter(path)),
        started: Instant::now(),
        status: None,
        details: String::new(),
        is_cancelled: false,
        error: None,
    })));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    log.line().status = Some(response.status());
    response.extensions().get::<ApiError>().into_iter().for_each(|error| log.failed(error));
    response
}
