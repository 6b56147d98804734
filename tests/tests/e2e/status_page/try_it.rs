//! The try-it box, against `serve` and against a chat API that says what no small model would.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use crynux_launch::devices::{DeviceKind, DeviceOptions, Machine};
use crynux_launch::web::http::{Access, ApiError, Server};
use crynux_launch::web::status::{self, StatusTracker};
use crynux_tests::{Launch, SMOLLM2, Served, fetch};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::HOSTILE;
use super::browser::Browser;
use crate::images::rig::small;

/// Reasons with the model's name and answers with the prompt, unless the prompt is an injection.
async fn chat(State(tracker): State<StatusTracker>, body: String) -> Result<Body, ApiError> {
    let request: Value = serde_json::from_str(&body).unwrap();
    let (model, prompt) = (&request["model"], request["messages"][0]["content"].as_str().unwrap());
    let event = |data: Value| format!("data: {data}\n\n");
    let delta = |delta| event(json!({"choices": [{"delta": delta}]}));
    let ending = match prompt {
        "refuse" => return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "full", HOSTILE)),
        "fail" => event(ApiError::internal("a rank went down").body()),
        "stall" | "break" => String::new(),
        _ => event(json!({"choices": [], "usage": {"completion_tokens": 2}})) + "data: [DONE]\n\n",
    };
    let text = delta(json!({"reasoning_content": model})) + &delta(json!({"content": prompt}));
    // A byte at a time, which splits lines and characters.
    let bytes = stream::iter((text + &ending).into_bytes());
    let bytes = bytes.chain(stream::pending().take(usize::from(prompt == "stall")));
    let entry = tracker.begin(model.as_str().unwrap(), "chat");
    Ok(Body::from_stream(bytes.map(move |byte| {
        entry.tokens(1);
        Ok::<_, Infallible>(vec![byte])
    })))
}

#[test]
#[ignore = "needs Chromium"]
fn answers_stream_as_text_and_can_be_stopped() {
    let mut browser = Browser::start();
    let devices = DeviceOptions { device: DeviceKind::Cpu, ..Default::default() };
    let machine = Machine::discover(&devices).unwrap();
    let tracker =
        StatusTracker::new(&devices, &Default::default(), Some(&machine), vec![HOSTILE.into()]);
    let server = Server::bind("127.0.0.1:0", &Access::default()).unwrap();
    let url = format!("http://{}", server.address());
    let chat = post(chat).with_state(tracker.clone());
    let server = server.spawn(status::routes(tracker).route("/v1/chat/completions", chat));
    browser.open(&url);
    browser.wait_for("#try", "Try a prompt");
    let ask = |browser: &mut Browser, prompt: &str, outcome: &str| {
        browser.type_into("#prompt", prompt);
        browser.click("#send");
        browser.wait_for("#outcome", outcome);
    };

    ask(&mut browser, "stall", "Running");
    browser.wait_for("#answer", "stall");
    browser.wait_for("#in-flight", "1");
    browser.click("#stop");
    browser.wait_for("#outcome", "Stopped");
    browser.wait_for("#unfinished", "1 cancelled");

    let prompt = format!("灯台 🌊\n  {HOSTILE}");
    ask(&mut browser, &prompt, "2 tokens in");
    browser.click("#thinking summary");
    assert_eq!(browser.on("#answer", "it.innerText"), prompt);
    assert_eq!(browser.text("#reasoning"), HOSTILE);
    browser.assert_no_markup();
    browser.assert_fits_every_screen();

    ask(&mut browser, "refuse", HOSTILE);
    browser.assert_no_markup();
    ask(&mut browser, "fail", "A rank went down");
    ask(&mut browser, "break", "The answer broke off");
    server.close(Duration::ZERO);
}

#[test]
#[ignore = "needs Chromium"]
fn a_real_model_answers_and_its_heads_are_drawn() {
    let mut browser = Browser::start();
    fetch(SMOLLM2);
    let served = Served::start(
        (Launch::new("serve").on_cpu(3).option("--model", SMOLLM2))
            .option("--mode", "tensor-parallel")
            .option("--max-output-tokens", "16"),
    );
    browser.open(&served.url);
    browser.wait_for("#state", "Serving");
    browser.type_into("#prompt", "What is the capital of France?");
    browser.click("#send");
    browser.wait_for("#outcome", "8 tokens in");
    assert_eq!(browser.text("#answer"), "The capital of France is Paris.");
    browser.wait_for("#tasks", "Succeeded");
    assert_eq!(browser.text("#plan h3"), SMOLLM2);
    let bands = "[...it.children].map(({style}) => [parseInt(style.top), style.width])";
    assert_eq!(browser.on(".grid", bands), json!([[0, "100%"], [33, "100%"], [66, "100%"]]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_pipeline_draws_and_its_copies_are_shown() {
    let mut browser = Browser::start();
    let model = small("sd15");
    let served = Served::start(Launch::new("serve").on_cpu(2).option("--model", model.path()));
    browser.open(&served.url);
    browser.wait_for("#state", "Serving");
    browser.type_into("#prompt", "a red cat");
    browser.click("#send");
    browser.wait_for("#outcome", "64×64 from seed");
    browser.wait_for("#tasks", "Succeeded");
    assert_eq!(browser.on("#image img", "it.naturalWidth"), 64);
    let bands = "[...it.children].map(({style}) => [parseInt(style.top), style.width])";
    assert_eq!(browser.on(".grid", bands), json!([[0, "100%"], [50, "100%"]]));
    browser.assert_fits_every_screen();
}
