use std::net::TcpListener;

use crynux_tests::{Launch, Reply, Served, windows_text};
use serde_json::{Value, json};

use super::rig::*;

fn refusal(reply: Reply) -> (u16, Value) {
    let (status, mut body) = (reply.status, reply.json());
    assert!(body["error"]["message"].is_string() && body["error"]["type"].is_string(), "{body}");
    (status, body["error"].take())
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let limits = ["--max-prompt-tokens", "100", "--max-output-tokens", "50"];
    let served = Served::start(launch("llama", 1).args(limits));
    let user = |content: Value| json!([{"role": "user", "content": content}]);
    let tool = |function: Value| json!([{"type": "function", "function": function}]);
    let schema = |schema: Value| json!({"type": "json_schema", "json_schema": {"schema": schema}});
    for (key, value, param) in [
        ("frequency_penalty", json!(2.5), "frequency_penalty"),
        ("logit_bias", json!({"bird": 1}), "logit_bias"),
        ("logit_bias", json!({"5": 101}), "logit_bias"),
        ("logit_bias", json!(vec![[5, 1]; 16_385]), "logit_bias"),
        ("stop_token_ids", json!([320]), "stop_token_ids"),
        ("mirostat", json!(2), "mirostat"),
        ("response_format", json!({"type": "xml"}), "response_format.type"),
        (
            "response_format",
            schema(json!({"type": "array", "uniqueItems": true})),
            "response_format",
        ),
        ("reasoning_effort", json!("utmost"), "reasoning_effort"),
        ("tool_choice", json!("required"), "tool_choice"),
        ("tools", tool(json!({"description": "f"})), "tools[0].function.name"),
        ("tools", tool(json!({"name": "f", "strict": true, "parameters": {"not": {}}})), "tools"),
        ("temperature", json!(-1), "temperature"),
        ("temperature", json!("hot"), "temperature"),
        ("n", json!(17), "n"),
        ("n", json!(1.5), "n"),
        ("top_k", json!(0.5), "top_k"),
        ("chat_template_kwargs", json!({"truncation": true}), "chat_template_kwargs.truncation"),
        ("max_tokens", json!(0), "max_tokens"),
        ("stop", json!(["a".repeat(257)]), "stop"),
        ("tools", tool(json!({"name": "f".repeat(257)})), "tools[0].function.name"),
        ("top_logprobs", json!(3), "top_logprobs"),
        ("stream_options", json!({"other": 1}), "stream_options.other"),
        (
            "chat_template_kwargs",
            json!({"chat_template": "x"}),
            "chat_template_kwargs.chat_template",
        ),
        ("messages", json!([]), "messages"),
        ("messages", json!([{"role": "wizard", "content": ""}]), "messages[0].role"),
        ("messages", user(json!([{"type": "input_audio"}])), "messages[0].content[0].type"),
        ("messages", user("a".repeat(100).into()), "messages"),
        ("messages", user("a".repeat(1 << 20).into()), "messages"),
    ] {
        let (status, error) = refusal(served.post(CHAT, &chat(json!({key: value}))));
        assert_eq!((status, &error["param"]), (400, &json!(param)), "{error}");
    }
    let neutral = json!({"frequency_penalty": 0.0, "stop": null, "user": "me", "audio": null});
    answer(&served, CHAT, &chat(neutral));

    let own = json!({"chat_template": "{{ 1 }}"});
    let task = json!({"model": name("llama"), "messages": user("Hi".into()), "template_args": own});
    assert_eq!(refusal(served.post("/v1/tasks", &task)).1["param"], "template_args.chat_template");

    for prompt in [json!(""), json!([320]), json!([-1]), json!({})] {
        assert_eq!(refusal(served.post(COMPLETIONS, &json!({"prompt": prompt}))).0, 400);
    }
    let task = json!({"model": name("llama"), "messages": [{"role": "wizard"}]});
    let (status, error) = refusal(served.post("/v1/tasks", &task));
    assert_eq!((status, &error["code"]), (400, &json!("task_args_invalid")));
}

#[test]
fn a_request_can_name_only_the_models_given() {
    let served = serve("llama");
    let own = answer(&served, CHAT, &chat(json!({})));
    for model in [name("qwen3"), "HuggingFaceTB/SmolLM2-135M-Instruct".into(), name("llama") + "/."]
    {
        let task = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}]});
        let (status, error) = refusal(served.post("/v1/tasks", &task));
        assert_eq!((status, &error["code"]), (404, &json!("model_not_found")));
        // A chat may say any name, and gets the one model.
        let reply = answer(&served, CHAT, &chat(json!({"model": model})));
        assert_eq!((&reply["model"], content(&reply)), (&json!(name("llama")), content(&own)));
    }
    assert_eq!(served.get("/v1/models").json()["data"][0]["id"], name("llama"));
    assert_eq!(served.get(&format!("/v1/models/{}", name("llama"))).json()["id"], name("llama"));
}

#[test]
fn bodies_are_limited_and_read_as_people_save_them() {
    let served = Served::start(launch("llama", 1).args(["--max-body-mib", "1"]));
    let send = |line: &str, body: &[u8]| Reply::from(served.send(line, &[], body));
    let post = |body: &[u8]| send(&format!("POST {CHAT}"), body);
    assert_eq!(refusal(post(&vec![b' '; 8 << 20])).0, 413);
    for body in [&b""[..], b"[]", b"{\"messages\": ", b"\xff", &[b'['; 100_000]] {
        assert_eq!(refusal(post(body)).0, 400);
    }
    assert_eq!(refusal(send(&format!("GET {CHAT}"), b"")).0, 405);
    assert_eq!(refusal(send("POST /v1/embeddings", b"")).0, 404);

    let request = chat(json!({}));
    let saved = windows_text(&serde_json::to_string_pretty(&request).unwrap());
    assert_eq!(content(&post(saved.as_bytes()).json()), content(&answer(&served, CHAT, &request)));
}

#[test]
fn the_key_and_the_origin_are_checked_on_every_route() {
    let served = Served::start(launch("llama", 1).env("CRYNUX_LAUNCH_API_KEY", "secret\n"));
    let (key, body) = ("Authorization: Bearer secret", chat(json!({})).to_string());
    let status = |line: &str, headers: &[&str]| {
        let body = if line.starts_with("POST") { body.as_bytes() } else { b"" };
        Reply::from(served.send(line, headers, body)).status
    };
    for line in ["POST /v1/chat/completions", "GET /v1/models", "GET /status", "GET /metrics"] {
        assert_eq!(status(line, &[]), 401, "{line}");
        assert_eq!(status(line, &[key]), 200, "{line}");
        assert_eq!(status(line, &[key, "Origin: https://other.example"]), 403, "{line}");
    }
    assert_eq!(status("GET /health", &[]), 200);
    assert!(!served.launch.stderr().contains("secret"));
}

#[test]
fn a_server_that_cannot_work_says_why_and_exits() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    launch("llama", 1).option("--listen", &address).fails_with(&[&address, "in use"]);
    Launch::new("serve")
        .on_cpu(1)
        .args(["--listen", "127.0.0.1:0", "--model", "./no-such-model"])
        .fails_with(&["cannot serve ./no-such-model"]);
}
