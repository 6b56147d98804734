//! The task parser agrees with pydantic 2.7.4, and its errors are safe for a node to search.

use crynux_launch::crynux::release::{Release, Schema, V3_5, V3_8};
use crynux_launch::crynux::task::{Block, Content, LlmTask, Message, TaskErrorKind};
use crynux_launch::text::prompt::{Entries, Json};
use crynux_tests::python;
use serde_json::{Value, json};

const UNSUPPORTED: [&str; 4] =
    ["forces a call", "strict tool", "response_format is", "quantization_config is"];

/// Writes a value as `scripts/reference/schema` does.
fn exact(value: &Json) -> Value {
    match value {
        Json::Null => Value::Null,
        Json::Bool(flag) => json!(flag),
        Json::Integer(integer) => json!({"integer": integer.to_string()}),
        Json::Huge { negative: true } => exact(&Json::Integer(i128::MIN)),
        Json::Huge { negative: false } => exact(&Json::Integer(i128::MAX)),
        Json::Float(float) if float.is_nan() => json!({"float": "nan"}),
        Json::Float(float) => json!({"float": format!("{:016x}", float.to_bits())}),
        Json::String(text) => json!(text),
        Json::List(items) => items.iter().map(exact).collect(),
        Json::Object(entries) => {
            let pairs: Value =
                entries.iter().map(|(key, item)| json!([key, exact(item)])).collect();
            json!({"entries": pairs})
        }
    }
}

fn present<const N: usize>(keys: [(&str, Option<Json>); N]) -> Json {
    Json::Object(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}

fn text(text: &str) -> Json {
    Json::String(text.into())
}

fn objects(objects: &Option<Vec<Entries>>) -> Json {
    objects.as_deref().map_or(Json::Null, Json::objects)
}

fn message(message: &Message) -> Json {
    let block = |block: &Block| match block {
        Block::Text(words) => json!({"type": "text", "text": words}).into(),
        Block::Image { base64 } => json!({"type": "image", "base64": base64}).into(),
    };
    let content = |content: &Option<Content>| match content {
        None => Json::Null,
        Some(Content::Text(words)) => text(words),
        Some(Content::Blocks(blocks)) => Json::List(blocks.iter().map(block).collect()),
    };
    present([
        ("role", message.role.map(text)),
        ("content", message.content.as_ref().map(content)),
        ("tool_call_id", message.tool_call_id.as_ref().map(|id| json!(id).into())),
        ("tool_calls", message.tool_calls.as_ref().map(objects)),
    ])
}

fn parsed(task: &LlmTask) -> Value {
    let config = &task.generation_config;
    let settings = present([
        ("max_new_tokens", config.max_new_tokens.map(Json::Integer)),
        ("stop_strings", config.stop_strings.as_ref().map(|strings| json!(strings).into())),
        ("do_sample", config.do_sample.map(Json::Bool)),
        ("num_beams", config.num_beams.map(Json::Integer)),
        ("temperature", config.temperature.map(Json::Float)),
        ("typical_p", config.typical_p.map(Json::Float)),
        ("top_k", config.top_k.map(Json::Integer)),
        ("top_p", config.top_p.map(Json::Float)),
        ("min_p", config.min_p.map(Json::Float)),
        ("repetition_penalty", config.repetition_penalty.map(Json::Float)),
        ("num_return_sequences", config.num_return_sequences.map(Json::Integer)),
    ]);
    json!({
        "model": task.model,
        "revision": task.revision,
        "tool_choice": task.tool_choice,
        "messages": exact(&Json::List(task.messages.iter().map(message).collect())),
        "tools": exact(&objects(&task.tools)),
        "generation_config": exact(&settings),
        "template_args": exact(&Json::Object(task.template_args.clone())),
        "seed": exact(&Json::Integer(task.seed)),
        "dtype": task.dtype.map_or("auto".into(), |dtype| dtype.to_string()),
        "quantize_bits": task.quantize_bits.map(|bits| exact(&Json::Integer(bits.into()))),
    })
}

#[test]
#[ignore = "needs Python 3.12 or older"]
fn verdicts_and_values_are_pydantics() {
    let agreed = compare(&V3_5, 20_000);
    assert!(agreed.valid > 5000 && agreed.invalid > 5000, "{agreed:?}");
    assert!(agreed.undecided < 200, "{agreed:?}");
}

#[test]
#[ignore = "needs Python 3.12 or older"]
fn strict_verdicts_and_values_are_pydantics() {
    let agreed = compare(&V3_8, 10_000);
    assert!(agreed.valid > 2000 && agreed.invalid > 2500 && agreed.unsupported > 300, "{agreed:?}");
    assert!(agreed.undecided < 400, "{agreed:?}");
}

#[derive(Debug, Default)]
struct Agreed {
    valid: usize,
    invalid: usize,
    /// Valid, but constrained or quantised.
    unsupported: usize,
    undecided: usize,
}

fn compare(release: &'static Release, tasks: usize) -> Agreed {
    let is_strict = release.schema == Schema::Strict;
    let mut command = python::command("reference.schema");
    let output = command.arg(tasks.to_string()).args(is_strict.then_some("--strict"));
    let output = output.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let (mut agreed, mut differences) = (Agreed::default(), Vec::new());
    for line in str::from_utf8(&output.stdout).unwrap().lines() {
        let (task, expected): (String, Value) = serde_json::from_str(line).unwrap();
        let ours = LlmTask::parse_for(release, &task, &mut drop).map(|task| parsed(&task));
        let says = |words: &[&str]| {
            ours.as_ref().is_err_and(|error| {
                error.kind == TaskErrorKind::Execution
                    && words.iter().any(|word| error.detail.contains(word))
            })
        };
        match &ours {
            Ok(ours) if *ours == expected => agreed.valid += 1,
            Err(error) if error.kind == TaskErrorKind::ArgsInvalid && expected.is_null() => {
                agreed.invalid += 1
            }
            _ if expected == "unsupported" && says(&UNSUPPORTED) => agreed.unsupported += 1,
            // The verdict depends on Python's version, so we give none.
            _ if says(&["surplus padding"]) && task.contains("=\"") => agreed.undecided += 1,
            _ if is_strict && says(&["versions of pydantic", "128 bits"]) => agreed.undecided += 1,
            _ => differences.push(format!("{task}\n  ours     {ours:?}\n  pydantic {expected}")),
        }
    }
    println!("{agreed:?}");
    differences.sort_by_key(String::len);
    let shortest = differences[..differences.len().min(8)].join("\n");
    assert!(differences.is_empty(), "{} differ, such as:\n{shortest}", differences.len());
    assert_eq!(agreed.valid + agreed.invalid + agreed.unsupported + agreed.undecided, tasks);
    agreed
}
