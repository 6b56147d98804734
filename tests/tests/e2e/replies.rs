//! What `serve` makes of replies with tool calls, from models with scripted replies.

use std::fs;

use crynux_tests::{Launch, Served, Tiny, python, shared};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";

fn request(model: &str) -> Value {
    let properties = json!({"path": {"type": "string"}, "text": {"type": "string"}});
    let save = json!({"name": "save", "parameters": {"type": "object", "properties": properties}});
    json!({
        "model": model,
        "messages": [{"role": "user", "content": "Save it."}],
        "tools": [{"type": "function", "function": save}],
        "temperature": 0,
    })
}

/// Of a whole answer's choice, or of a stream's.
fn essence<'a>(choices: impl Iterator<Item = &'a Value>, key: &str) -> Value {
    let (mut reasoning, mut content) = (String::new(), String::new());
    let (mut calls, mut finish) = (Vec::<Value>::new(), &Value::Null);
    for choice in choices {
        let message = &choice[key];
        reasoning += message["reasoning_content"].as_str().unwrap_or_default();
        content += message["content"].as_str().unwrap_or_default();
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            assert_eq!(call["function"]["name"], "save");
            calls.push(
                serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap(),
            );
        }
        finish = &choice["finish_reason"];
    }
    json!({"reasoning": reasoning, "content": content, "calls": calls, "finish": finish})
}

/// A case has what the model `says`, whether the prompt opens its `thinking`, any `stop` strings,
/// and the right `reasoning`, `content` and `calls`.
fn assert_answers(cases: &[Value]) {
    let folder = tempfile::tempdir().unwrap();
    let python = python::launch("reference.client.scripted_model").arg(folder.path());
    let says = cases.iter().map(|case| format!("--says={}", case["says"].as_str().unwrap()));
    python.args(says).succeeds();
    let model = |index: usize| format!("{}/{index}", folder.path().display());
    let models = (0..cases.len()).flat_map(|index| ["--model".into(), model(index)]);
    let served = Served::start(Launch::new("serve").on_cpu(1).args(models));

    for (index, case) in cases.iter().enumerate() {
        let mut request = request(&model(index));
        request["stop"] = case["stop"].clone();
        request["chat_template_kwargs"] = json!({"open_thinking": case["thinking"] == true});
        let whole = served.post(CHAT, &request).json();
        let calls = case["calls"].as_array().unwrap();
        let expected = json!({
            "reasoning": case["reasoning"].as_str().unwrap_or_default(),
            "content": case["content"].as_str().unwrap_or_default(),
            "calls": calls,
            "finish": if calls.is_empty() { "stop" } else { "tool_calls" },
        });
        assert_eq!(essence([&whole["choices"][0]].into_iter(), "message"), expected, "{whole}");

        request["stream"] = true.into();
        let events = served.post(CHAT, &request).events();
        let chunks = events.iter().filter_map(|event| event.pointer("/choices/0"));
        assert_eq!(essence(chunks, "delta"), expected);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_recorded_replies_have_their_right_values() {
    let folder = shared(".");
    let lines = fs::read_to_string(folder.join("reply-cases.jsonl")).unwrap();
    let cases: Vec<_> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_answers(&cases);
}

#[test]
fn hermes_calls_survive_missing_tags_thinking_and_stop_strings() {
    let (one, two) = (json!({"path": "1"}), json!({"path": "2", "text": "</tool_call>"}));
    let [first, second] = [&one, &two].map(|it| json!({"name": "save", "arguments": it}));
    let draft = format!("Maybe\n\n<tool_call>\n{first}\n</tool_call>");
    assert_answers(&[
        json!({"says": format!("<tool_call>\n{first}\n<tool_call>\n{second}"), "calls": [one, two]}),
        json!({"says": format!("Now.\n{first}\n</tool_call>"), "content": "Now.", "calls": [one]}),
        json!({"thinking": true, "says": draft, "reasoning": "Maybe", "calls": [one]}),
        json!({
            "thinking": true, "stop": "\n\n", "says": format!("{draft}\n</think>\n\nNo.\n\nMore."),
            "reasoning": draft, "content": "No.", "calls": [],
        }),
    ]);
}

#[test]
#[ignore = "needs ../shared"]
fn tools_are_taken_only_under_the_real_templates_whose_calls_we_parse() {
    let folder = shared("chat-templates");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.extension() == Some("jinja".as_ref())).collect();
    paths.sort();
    let models: Vec<_> = paths.iter().map(|_| Tiny::get().copy_of("llama")).collect();
    let mut launch = Launch::new("serve").on_cpu(1);
    for (model, template) in models.iter().zip(&paths) {
        fs::copy(template, model.path().join("chat_template.jinja")).unwrap();
        launch = launch.option("--model", model.path());
    }
    let served = Served::start(launch);

    let takes_tools = |&(model, _): &(&tempfile::TempDir, _)| {
        let mut request = request(model.path().to_str().unwrap());
        request["tools"][0]["function"]["description"] = "Saves".into();
        request["max_tokens"] = 1.into();
        let answer = served.post(CHAT, &request).json();
        let error = &answer["error"];
        // The tiny model's context is too short for most of these prompts.
        let is_taken = error.is_null() || error["code"] == "context_length_exceeded";
        assert!(is_taken || error["param"] == "tools", "{answer}");
        is_taken
    };
    let taken = models.iter().zip(&paths).filter(takes_tools);
    let taken: Vec<_> = taken.map(|(_, path)| path.file_stem().unwrap()).collect();
    assert_eq!(
        taken,
        ["Hermes-3-Llama-3.1-8B-tool_use", "Qwen2.5-7B-Instruct", "Qwen3.5", "Qwen3"]
    );
}
