//! The page beside a chat API that says what no small model would.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use crynux_launch::devices::{DeviceKind, DeviceOptions, Machine};
use crynux_launch::web::http::{Access, ApiError, Running, Server};
use crynux_launch::web::status::{self, StatusTracker};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::HOSTILE;
use super::browser::Browser;

/// A small model's speed on a fast card.
const TOKEN_INTERVAL: Duration = Duration::from_millis(1);

type Requests = Arc<Mutex<Vec<Value>>>;

pub struct ScriptedApi {
    requests: Requests,
    server: Running,
}

impl ScriptedApi {
    /// Starts the server, and opens its page.
    pub fn open_in(browser: &mut Browser) -> Self {
        let devices = DeviceOptions { device: DeviceKind::Cpu, ..Default::default() };
        let machine = Machine::discover(&devices).unwrap();
        let tracker =
            StatusTracker::new(&devices, &Default::default(), Some(&machine), vec![HOSTILE.into()]);
        let server = Server::bind("127.0.0.1:0", &Access::default()).unwrap();
        let (url, requests) = (format!("http://{}", server.address()), Requests::default());
        let chat = post(chat).with_state((tracker.clone(), requests.clone()));
        let server = server.spawn(status::routes(tracker).route("/v1/chat/completions", chat));
        browser.open(&url);
        browser.wait_for("#chat", "Try the model");
        Self { requests, server }
    }

    pub fn request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }

    /// The latest request's messages, each as `role: content`.
    pub fn messages(&self) -> Vec<String> {
        let requests = self.requests.lock().unwrap();
        let messages = requests.last().unwrap()["messages"].as_array().unwrap();
        let line = |it: &Value| ["role", "content"].map(|key| it[key].as_str().unwrap()).join(": ");
        messages.iter().map(line).collect()
    }

    pub fn close(self) {
        self.server.close(Duration::ZERO);
    }
}

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

fn delta(key: &str, text: &str) -> String {
    event(json!({"choices": [{"delta": {key: text}}]}))
}

/// Reasons with the model's name and answers with the last message, unless that is a command.
async fn chat(
    State((tracker, requests)): State<(StatusTracker, Requests)>,
    body: String,
) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap();
    requests.lock().unwrap().push(request.clone());
    let message = request["messages"].as_array().unwrap().last().unwrap();
    let (model, prompt) =
        (request["model"].as_str().unwrap(), message["content"].as_str().unwrap());
    let reasoning = delta("reasoning_content", model);
    let answer = reasoning.clone() + &delta("content", prompt);
    let usage = event(json!({"choices": [], "usage": {"completion_tokens": 2}}));
    let text = match prompt {
        "refuse" => {
            return ApiError::new(StatusCode::TOO_MANY_REQUESTS, "full", HOSTILE).into_response();
        }
        "proxy" => return (StatusCode::BAD_GATEWAY, "<h1>Bad Gateway</h1>").into_response(),
        "garble" => "data: {\n\n".into(),
        "fail" => answer + &event(ApiError::internal("a rank went down").body()),
        "stall" | "break" => answer,
        "ponder" => reasoning,
        "wait" | "endless" => String::new(),
        _ => answer + &usage + "data: [DONE]\n\n",
    };
    // A byte at a time, which splits lines and characters.
    let bytes = stream::iter(text.into_bytes()).map(|byte| vec![byte]);
    let rest = match prompt {
        "stall" | "ponder" | "wait" => stream::pending().boxed(),
        "endless" => endless_answer().boxed(),
        _ => stream::empty().boxed(),
    };
    let task = tracker.begin(model, "chat");
    let body = bytes.chain(rest).inspect(move |_| task.tokens(1)).map(Ok::<_, Infallible>);
    Body::from_stream(body).into_response()
}

/// The tokens `t0`, `t1` and so on: a long paragraph, a long list, and a fence that never ends.
fn endless_answer() -> impl Stream<Item = Vec<u8>> {
    let (started, mut sent) = (Instant::now(), 0);
    stream::poll_fn(move |context| {
        if started.elapsed() < TOKEN_INTERVAL * sent {
            let waker = context.waker().clone();
            thread::spawn(|| {
                thread::sleep(TOKEN_INTERVAL);
                waker.wake();
            });
            return Poll::Pending;
        }
        let gap = match (sent, sent % 10) {
            (1000..2000, 0) => "\n- ",
            (2000, _) => "\n```\n",
            (2000.., 0) => "\n",
            _ => " ",
        };
        let token = delta("content", &format!("{gap}t{sent}"));
        sent += 1;
        Poll::Ready(Some(token.into_bytes()))
    })
}
