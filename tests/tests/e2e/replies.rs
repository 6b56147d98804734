//! What `serve` makes of replies with tool calls, from models with scripted replies.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Served, python, shared};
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
    let (mut calls, mut finish) = (Vec::<String>::new(), &Value::Null);
    for choice in choices {
        let message = &choice[key];
        reasoning += message["reasoning_content"].as_str().unwrap_or_default();
        content += message["content"].as_str().unwrap_or_default();
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            if let Some(name) = call["function"]["name"].as_str() {
                assert_eq!(name, "save");
                calls.push(String::new());
            }
            *calls.last_mut().unwrap() +=
                call["function"]["arguments"].as_str().unwrap_or_default();
        }
        finish = &choice["finish_reason"];
    }
    // Unfinished arguments stay text.
    let calls =
        calls.into_iter().map(|text| serde_json::from_str(&text).unwrap_or(Value::from(text)));
    let calls: Vec<_> = calls.collect();
    json!({"reasoning": reasoning, "content": content, "calls": calls, "finish": finish})
}

fn use_template(model: &Path, name: &str) {
    let template = fs::read_to_string(shared("chat-templates").join(format!("{name}.jinja")));
    // The script follows a line break, with which only Mistral's prompt does not end.
    let cue = if name.starts_with("Mistral") { "{{ '\\n' }}" } else { "" };
    fs::write(model.join("chat_template.jinja"), template.unwrap() + cue).unwrap();
    let path = model.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["max_position_embeddings"] = 2048.into();
    fs::write(path, config.to_string()).unwrap();
}

/// A case has what the model `says`, whether the prompt opens its `thinking`, any `stop` strings,
/// and the right `reasoning`, `content` and `calls`. It may name a real `template`, and have a
/// `tool_choice`. `streamed_calls` are the calls of a stream, if some are broken.
fn assert_answers(cases: &[Value]) {
    let folder = tempfile::tempdir().unwrap();
    let python = python::launch("reference.client.scripted_model").arg(folder.path());
    let says = cases.iter().map(|case| format!("--says={}", case["says"].as_str().unwrap()));
    python.args(says).succeeds();
    let model = |index: usize| format!("{}/{index}", folder.path().display());
    for (index, case) in cases.iter().enumerate() {
        if let Some(name) = case["template"].as_str() {
            use_template(model(index).as_ref(), name);
        }
    }
    let models = (0..cases.len()).flat_map(|index| ["--model".into(), model(index)]);
    let served = Served::start(Launch::new("serve").on_cpu(1).args(models));

    for (index, case) in cases.iter().enumerate() {
        let mut request = request(&model(index));
        request["stop"] = case["stop"].clone();
        request["tool_choice"] = case["tool_choice"].clone();
        request["chat_template_kwargs"] = json!({"open_thinking": case["thinking"] == true});
        let whole = served.post(CHAT, &request).json();
        let calls = case["calls"].as_array().unwrap();
        let mut expected = json!({
            "reasoning": case["reasoning"].as_str().unwrap_or_default(),
            "content": case["content"].as_str().unwrap_or_default(),
            "calls": calls,
            "finish": if calls.is_empty() { "stop" } else { "tool_calls" },
        });
        assert_eq!(essence([&whole["choices"][0]].into_iter(), "message"), expected, "{whole}");

        request["stream"] = true.into();
        let events = served.post(CHAT, &request).events();
        let chunks = events.iter().filter_map(|event| event.pointer("/choices/0"));
        if let Some(calls) = case.get("streamed_calls") {
            expected["calls"] = calls.clone();
        }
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
    let broken = r#"<tool_call>{"name": "save", "arguments": {"path": "1"}}, "text": "a"}}"#;
    assert_answers(&[
        json!({"says": broken, "content": broken, "calls": [], "streamed_calls": [r#"{"path": "1""#]}),
        json!({
            "says": broken, "stop": "1", "content": broken.split_once('1').unwrap().0,
            "calls": [], "streamed_calls": [r#"{"path": ""#],
        }),
        json!({"says": format!("<tool_call>{first}").replace('1', "a\n\tb"), "calls": [{"path": "a\n\tb"}]}),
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
fn each_family_s_call_is_read_under_its_real_template() {
    let (arguments, calls) = (r#"{"path": "a.txt"}"#, json!([{"path": "a.txt"}]));
    let object = |key| format!(r#"{{"name": "save", "{key}": {arguments}}}"#);
    let case = |template, says: String, tool_choice| json!({"template": template, "says": says, "tool_choice": tool_choice, "calls": calls});
    let mut deepseek = case(
        "DeepSeek-R1-Distill-Qwen-32B",
        format!(
            "Yes.\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>save\n\
             ```json\n{arguments}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        ),
        "required",
    );
    deepseek["reasoning"] = "Yes.".into();
    assert_answers(&[
        case("Llama-3.1-8B-Instruct", object("parameters"), "auto"),
        case(
            "Mistral-Nemo-Instruct-2407",
            format!("[TOOL_CALLS][{}]", object("arguments")),
            "auto",
        ),
        case("Gemma-3", format!("<tool_call>\n{}\n</tool_call>", object("arguments")), "required"),
        deepseek,
    ]);
}

/// Makes the script's piece with an `@` into this token, which no generation config lists.
fn rename_marked_piece(model: &Path, token: &str) {
    let path = model.join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let piece = vocab.keys().find(|it| it.len() > 1 && it.contains('@')).unwrap().clone();
    let id = vocab.remove(&piece).unwrap();
    vocab.insert(token.into(), id);
    fs::write(path, tokenizer.to_string()).unwrap();
}

#[test]
fn harmony_gemma_and_glm_reason_and_call_in_every_api() {
    let replies = [
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary\
             <|message|>Now.<|end|><|start|>assistant<|channel|>commentary to=functions.save \
             <|constrain|>json<|message|>{\"path\": \"7\"}",
            "<|call|>",
        ),
        (
            "<|channel>thought\nHm.<channel|>Now.<|tool_call>call:save{path:<|\"|>7<|\"|>}<tool_call|>",
            "<|tool_response>",
        ),
        (
            "<think>Hm.</think>Now.<tool_call>save<arg_key>path</arg_key><arg_value>7</arg_value>\
             </tool_call>",
            "<|observation|>",
        ),
    ];
    let folder = tempfile::tempdir().unwrap();
    let says = replies.map(|(reply, _)| format!("--says={reply}\t\t\t\t@\t\t\t\tand too much"));
    python::launch("reference.client.scripted_model").arg(folder.path()).args(says).succeeds();
    let models = [0, 1, 2].map(|index| format!("{}/{index}", folder.path().display()));
    for (model, (reply, end)) in models.iter().zip(replies) {
        // The markers that it mentions decide the format, and the line break starts the script.
        let template = format!("{{# {reply}{end} #}}{{{{ messages[-1].content ~ '\\n' }}}}");
        fs::write(Path::new(model).join("chat_template.jinja"), template).unwrap();
        rename_marked_piece(model.as_ref(), end);
    }
    let options = models.iter().flat_map(|model| ["--model", model]);
    let served = Served::start(Launch::new("serve").on_cpu(1).args(options));

    let arguments = json!({"path": "7"});
    for model in &models {
        let mut request = request(model);
        let expected = json!({"reasoning": "Hm.", "content": "Now.", "calls": [arguments], "finish": "tool_calls"});
        let whole = served.post(CHAT, &request).json();
        assert_eq!(essence([&whole["choices"][0]].into_iter(), "message"), expected, "{whole}");
        request["stream"] = true.into();
        let events = served.post(CHAT, &request).events();
        let chunks = events.iter().filter_map(|event| event.pointer("/choices/0"));
        assert_eq!(essence(chunks, "delta"), expected);

        let schema = &request["tools"][0]["function"]["parameters"];
        let tools = json!([{"type": "function", "name": "save", "parameters": schema}]);
        let asked = json!({"model": model, "input": "Save it.", "tools": tools});
        let output = &served.post("/v1/responses", &asked).json()["output"];
        let texts = [0, 1].map(|item| &output[item]["content"][0]["text"]);
        assert_eq!(texts, ["Hm.", "Now."], "{output}");
        assert_eq!(output[2]["arguments"], r#"{"path": "7"}"#);

        let asked = json!({
            "model": model, "messages": request["messages"], "max_tokens": 200,
            "thinking": {"type": "adaptive"}, "tools": [{"name": "save", "input_schema": schema}],
        });
        let blocks = &served.post("/v1/messages", &asked).json()["content"];
        assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"]], ["Hm.", "Now."], "{blocks}");
        assert_eq!(blocks[2]["input"], arguments);
    }
}
