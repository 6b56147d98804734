//! The two requests that the benchmark makes: the list of models, and a streamed chat.

use std::io::{BufReader, Read};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder, Timeout};

use super::error::{RequestError, printable, server_message};
use super::stream::{self, Reply, StreamError};
use super::{ApiUrl, ServeBenchError};
use crate::util::http_client;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that is read of a body, besides [`BYTES_PER_TOKEN`] for each token of a stream.
const BODY_BYTES: u64 = 16 << 20;
const BYTES_PER_TOKEN: u64 = 4096;

pub struct ApiClient {
    agent: Agent,
    pub(super) url: ApiUrl,
    key: Option<String>,
    timeout: Duration,
}

/// What every chat request of a run has in common.
pub(super) struct ChatSettings {
    pub model: String,
    pub temperature: f64,
    /// Some servers refuse these two.
    pub ignore_eos: bool,
    pub include_usage: bool,
}

impl ApiClient {
    pub fn new(url: ApiUrl, key: Option<String>, timeout: Duration) -> Self {
        let config = http_client::config()
            // A proxy would be measured too.
            .proxy(None)
            .max_redirects(0)
            // A kept connection that the server has just closed would count as a failure.
            .max_idle_connections(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(timeout));
        Self { agent: config.build().new_agent(), url, key, timeout }
    }

    pub(super) fn first_model(&self) -> Result<String, ServeBenchError> {
        let list = || {
            let request = self.authorized(self.agent.get(format!("{}/models", self.url)));
            let body = read_text(self.accepted(request.call())?);
            serde_json::from_str::<Value>(&body)
                .map_err(|_| RequestError::NotTheApi("something other than JSON".into()))
        };
        let list =
            list().map_err(|cause| ServeBenchError::Models { url: self.url.clone(), cause })?;
        let first = list["data"][0]["id"].as_str().map(String::from);
        first.ok_or_else(|| ServeBenchError::NoModel(self.url.clone()))
    }

    pub(super) fn chat(
        &self,
        settings: &ChatSettings,
        messages: &[Value],
        max_tokens: u32,
    ) -> Result<Reply, RequestError> {
        let mut body = json!({
            "model": settings.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": settings.temperature,
            "stream": true,
        });
        if settings.ignore_eos {
            body["ignore_eos"] = true.into();
        }
        if settings.include_usage {
            body["stream_options"] = json!({"include_usage": true});
        }
        let body = body.to_string();
        let request = self.authorized(self.agent.post(format!("{}/chat/completions", self.url)));

        let sent = Instant::now();
        let body = self.accepted(request.content_type("application/json").send(body))?;
        match body.mime_type() {
            Some("text/event-stream") | None => {}
            Some("application/json") => return Err(RequestError::NotStreamed),
            Some(other) => return Err(RequestError::NotTheApi(printable(other))),
        }
        let limit = BODY_BYTES + BYTES_PER_TOKEN * u64::from(max_tokens);
        let events = BufReader::new(body.into_with_config().limit(limit).reader());
        stream::read(events, || sent.elapsed()).map_err(|error| match error {
            StreamError::Io(error) => match ureq::Error::from(error) {
                ureq::Error::Timeout(_) => RequestError::Timeout(self.timeout),
                ureq::Error::BodyExceedsLimit(_) => {
                    RequestError::Broken("it runs far past max_tokens".into())
                }
                error => RequestError::Broken(describe(error)),
            },
            StreamError::Content(error) => error,
        })
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    /// The body of a successful response that is not a web page.
    fn accepted(&self, sent: Result<Response<Body>, ureq::Error>) -> Result<Body, RequestError> {
        let response = sent.map_err(|error| match error {
            ureq::Error::Timeout(Timeout::Global) => RequestError::Timeout(self.timeout),
            ureq::Error::Protocol(_) => RequestError::NotTheApi("something other than HTTP".into()),
            error => RequestError::Connection(describe(error)),
        })?;
        let (status, body) = (response.status(), response.into_body());
        let page = (body.mime_type() == Some("text/html")).then(|| "an HTML page".to_owned());
        match (status.is_success(), page) {
            (true, None) => Ok(body),
            (true, Some(page)) => Err(RequestError::NotTheApi(page)),
            (false, page) => {
                let message = page.unwrap_or_else(|| server_message(&read_text(body)));
                Err(RequestError::Refused { status, message })
            }
        }
    }
}

/// As much of a body as arrives.
fn read_text(body: Body) -> String {
    let mut bytes = Vec::new();
    let _ = body.into_reader().take(BODY_BYTES).read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

fn describe(error: ureq::Error) -> String {
    match error {
        ureq::Error::Io(error) => error.to_string(),
        error => error.to_string(),
    }
}
