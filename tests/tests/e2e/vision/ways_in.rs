//! A task, `run --image` and the API show a model the same image.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use crynux_tests::{Launch, Mode, Served, Tiny, run_tasks};
use serde_json::{Value, json};

use super::inputs::file;

const QUESTION: &str = "What is it?";
const CHAT: &str = "/v1/chat/completions";

fn task(model: &Path, image: Option<&str>, settings: Value) -> Value {
    let block = |name| json!({"type": "image", "base64": BASE64_STANDARD.encode(file(name))});
    let blocks = image.map(block).into_iter().chain([json!({"type": "text", "text": QUESTION})]);
    let messages = json!([{"role": "user", "content": blocks.collect::<Value>()}]);
    json!({"model": model, "messages": messages, "generation_config": settings})
}

fn chat(url: &str) -> Value {
    let parts = json!([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": QUESTION}]);
    json!({"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 12})
}

fn data_url(name: &str) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file(name)))
}

#[test]
fn only_a_task_ignores_the_orientation() {
    let (model, folder) = (Tiny::made_by("vision").model("qwen3-vl"), tempfile::tempdir().unwrap());
    let write = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let settings = json!({"max_new_tokens": 12});
    let tasks = ["turned-1.png", "turned-6.png"].map(|name| {
        write(
            &format!("{name}.json"),
            task(&model, Some(name), settings.clone()).to_string().as_bytes(),
        )
    });
    let outcomes = run_tasks(&tasks, 1, Mode::DeviceMap).outcomes;
    assert_eq!(outcomes[0], outcomes[1]);

    let run = |name| {
        let report = folder.path().join("report.json");
        let launch = Launch::run_on_cpu(1).option("--model", &model).option("--prompt", QUESTION);
        let launch = launch.option("--image", write(name, &file(name))).option("--report", &report);
        let launch = launch.option("--numerics", "reference");
        let text = launch.args(["--max-new-tokens", "12", "--digest"]).succeeds();
        let report: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        (text.trim().to_owned(), report["logits_sha256"].clone())
    };
    let (plain, turned) = (run("turned-1.png"), run("turned-6.png"));
    assert_eq!(plain, (outcomes[0].text(), json!(outcomes[0].logits_sha256)));
    assert_ne!(plain.0, turned.0);
    let piped = Launch::run_on_cpu(1).option("--model", &model).option("--prompt", QUESTION);
    let piped = piped.args(["--max-new-tokens", "12", "--image", "-"]).stdin(file("turned-6.png"));
    assert_eq!(piped.option("--numerics", "reference").succeeds().trim(), turned.0);

    let launch = Launch::new("serve").on_cpu(1).option("--numerics", "reference");
    let served = Served::start(launch.option("--model", &model));
    for (name, (text, _)) in [("turned-1.png", plain), ("turned-6.png", turned)] {
        let answer = served.post(CHAT, &chat(&data_url(name))).json();
        assert_eq!(
            answer["choices"][0]["message"]["content"].as_str().map(str::trim),
            Some(&*text),
            "{answer}"
        );
        let image = json!({"type": "input_image", "image_url": data_url(name), "detail": "high"});
        let input =
            json!([{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]);
        let request = json!({"input": input, "temperature": 0, "max_output_tokens": 12});
        let response = served.post("/v1/responses", &request).json();
        let source = json!({"type": "base64", "data": BASE64_STANDARD.encode(file(name))});
        let mut request = chat("");
        request["messages"][0]["content"][0] = json!({"type": "image", "source": source});
        let message = served.post("/v1/messages", &request).json();
        for said in [&response["output"][0]["content"][0]["text"], &message["content"][0]["text"]] {
            assert_eq!(*said, answer["choices"][0]["message"]["content"], "{response} {message}");
        }
    }

    let rows = json!({"max_new_tokens": 2, "do_sample": true, "num_return_sequences": 2});
    let choices = |image| {
        let result = served.post("/v1/tasks", &task(&model, image, rows.clone())).json();
        result["choices"].as_array().map(Vec::len)
    };
    assert_eq!((choices(Some("turned-1.png")), choices(None)), (Some(2), Some(1)));

    let host = TcpListener::bind("127.0.0.1:0").unwrap();
    host.set_nonblocking(true).unwrap();
    let url = format!("http://{}/a.png", host.local_addr().unwrap());
    for url in [&url, "data:image/png;base64,AAAA", "data:image/png;base64,!"] {
        let error = served.post(CHAT, &chat(url)).json();
        assert_eq!(error["error"]["param"], "messages[0].content[0].image_url.url", "{error}");
    }
    assert_eq!(host.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_text_model_refuses_images_by_name() {
    let (model, image) = (Tiny::get().model("llama"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&image, file("rgb-8.png")).unwrap();
    let launch = Launch::run_on_cpu(1).option("--model", &model).option("--prompt", QUESTION);
    let run = launch.option("--image", image.path()).finish();
    assert!(run.status.code() == Some(1) && run.stderr.contains("reads only text"), "{run:?}");

    let served = Served::start(Launch::new("serve").on_cpu(1).option("--model", &model));
    let task = task(&model, Some("rgb-8.png"), json!({}));
    for reply in [served.post(CHAT, &chat(&data_url("rgb-8.png"))), served.post("/v1/tasks", &task)]
    {
        assert_eq!(reply.status, 400);
        assert!(reply.text().contains("reads only text"));
    }
}
