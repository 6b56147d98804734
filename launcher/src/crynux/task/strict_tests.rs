//! LLM tasks under the strict schema, and the rules by which their rows end.

use serde_json::{Value, json};

use super::Executor::Classic;
use super::TaskErrorKind::{ArgsInvalid, Execution};
use super::tests::{defaults, parse, prompt, with_template};
use super::*;
use crate::crynux::release::{V3_5, V3_8};
use crate::text::prompt::fixtures::{self, EOS, bytes};

fn strict(mut fields: Value) -> Value {
    fields["version"] = "3.8.0".into();
    fields
}

fn tool(function: Value) -> Value {
    json!({"function": function, "type": "function"})
}

#[test]
fn a_refusal_names_its_cause_and_a_node_sees_no_text_of_the_task() {
    let (plain, exact) = (tool(json!({"name": "f"})), tool(json!({"name": "f", "strict": "yes"})));
    let long = tool(json!({"name": "f", "parameters": {"secret": "x".repeat(65_536)}}));
    let quantized = |kwargs| json!({"quant_method": "fp8", "quant_kwargs": kwargs});
    for (fields, kind, named) in [
        (json!({"secret": 1}), ArgsInvalid, "secret is not a key"),
        (json!({"quantize_bits": null}), ArgsInvalid, "quantize_bits"),
        (json!({"messages": [{"secret": 1}]}), ArgsInvalid, "messages[0].secret"),
        (json!({"generation_config": {"secret": 1}}), ArgsInvalid, "generation_config.secret"),
        (json!({"revision": ""}), ArgsInvalid, "revision"),
        (json!({"tools": [{"name": "f"}]}), ArgsInvalid, "tools[0].type"),
        (json!({"tools": [plain, plain]}), ArgsInvalid, "different names"),
        (json!({"tools": [long]}), ArgsInvalid, "tools[0].function.parameters"),
        (json!({"tool_choice": "required"}), ArgsInvalid, "no tools"),
        (json!({"tool_choice": tool(json!({"name": "secret"}))}), ArgsInvalid, "tool_choice"),
        (json!({"response_format": {"type": "json_object"}, "x": 1}), ArgsInvalid, "x is not"),
        (json!({"quantization_config": quantized(json!({"dequantize": 0}))}), ArgsInvalid, "deq"),
        (json!({"quantization_config": quantized(json!({}))}), Execution, "quantization_config"),
        (json!({"response_format": {"type": "json_object"}}), Execution, "response_format"),
        (json!({"tools": [plain], "tool_choice": "required"}), Execution, "tool_choice"),
        (json!({"tools": [plain], "tool_choice": plain}), Execution, "tool_choice"),
        (json!({"tools": [exact]}), Execution, "strict tool"),
        (json!({"seed": "-05"}), Execution, "pydantic"),
        (json!({"generation_config": {"top_p": u64::MAX}}), Execution, "pydantic"),
    ] {
        let error = parse(strict(fields)).expect_err(named);
        assert!(error.kind == kind && error.detail.contains(named), "{named}: {error}");
        assert!(!error.traceback().contains("secret"), "{error}");
    }
    assert!(parse(strict(json!({"tools": [exact], "tool_choice": "none"}))).is_ok());
}

#[test]
fn a_worker_reads_a_task_by_its_own_schema() {
    let read = |release, keys: &str| {
        let (task, mut ignored) = (format!(r#"{{"model": "a", {keys} "messages": []}}"#), vec![]);
        let task = LlmTask::parse_for(release, &task, &mut |key| ignored.push(key));
        task.map(|task| (task.revision, ignored)).map_err(|error| error.kind)
    };
    let keys = r#""version": "3.0.0", "revision": "r","#;
    assert_eq!(read(&V3_5, keys), Ok((None, vec!["revision".into()])));
    assert_eq!(read(&V3_8, keys), Ok((Some("r".into()), vec![])));
    assert_eq!(read(&V3_8, ""), Err(ArgsInvalid));
    assert_eq!(read(&V3_8, &keys.repeat(2)), Err(Execution));
}

#[test]
fn a_template_sees_a_tools_keys_in_the_schemas_order() {
    let function =
        json!({"strict": 0, "parameters": {"b": 1, "a": 2}, "description": "", "name": "f"});
    let seen =
        prompt(&with_template("{{ tools|tojson }}"), strict(json!({"tools": [tool(function)]})));
    let function =
        r#""name": "f", "description": "", "parameters": {"b": 1, "a": 2}, "strict": false"#;
    assert_eq!(seen.unwrap(), format!(r#"[{{"type": "function", "function": {{{function}}}}}]"#));
}

#[test]
fn template_args_override_nothing_that_the_worker_sets() {
    let tokenizer = with_template(
        "{{ add_generation_prompt }} {{ tools }} {{ tool_choice }} {{ a|default('') + 'b' }}",
    );
    let seen = |mut fields: Value, a: Value| {
        fields["template_args"] = json!({
            "tokenize": true, "add_generation_prompt": false, "tools": [{}], "tool_choice": 1, "a": a,
        });
        prompt(&tokenizer, strict(fields)).unwrap()
    };
    let own = json!({"tools": [], "tool_choice": "none"});
    assert_eq!(seen(json!({}), json!("a")), "True [{}] 1 ab");
    assert_eq!(seen(own.clone(), json!("a")), "True [] none ab");
    // The type error drops `a`, and nothing else.
    assert_eq!(seen(own, json!(1)), "True [] none b");
}

fn prepared(fields: Value, model: Value) -> Result<PreparedLlmTask, TaskError> {
    prepare(&parse(fields)?, &fixtures::byte_level(json!({})), &defaults(model), Classic)
}

fn choices(result: &LlmResult) -> Vec<(&str, &str)> {
    result.choices.iter().map(|it| (it.content.as_str(), it.finish_reason.name())).collect()
}

#[test]
fn every_eos_token_of_the_model_and_no_other_is_reported_as_stop() {
    let ending = |fields, row: &[u32]| {
        let prepared = prepared(fields, json!({"eos_token_id": [33, 46]})).unwrap();
        let result = prepared.result(&[row.into()], &fixtures::byte_level(json!({}))).unwrap();
        (result.choices[0].finish_reason.name(), result.ended_on_other_eos)
    };
    let rows: [&[u32]; 3] = [&[97, 46], &[97, EOS], &[97, 98]];
    let expected = [("stop", true), ("length", true), ("length", false)];
    assert_eq!(rows.map(|row| ending(strict(json!({})), row)), expected);
    let expected = [("length", false), ("stop", false), ("length", false)];
    assert_eq!(rows.map(|row| ending(json!({}), row)), expected);
}

#[test]
fn a_stop_string_is_cut_from_the_text_and_its_row_is_padded() {
    let settings = |strings| {
        let config = json!({"do_sample": true, "num_return_sequences": 4, "stop_strings": strings});
        strict(json!({"generation_config": config}))
    };
    let rows = ["ia bcde", "iabcxyz", "i.-----", "ixyzxyz"].map(bytes);
    let result = |strings, model| {
        let prepared = prepared(settings(strings), model).unwrap();
        prepared.result(&rows, &fixtures::byte_level(json!({}))).unwrap()
    };
    // The prompt ends in `hi`, which takes no part in a match.
    let padded = json!({"eos_token_id": 46, "pad_token_id": 45});
    let stopped = result(json!(["", "ii", "bc", "abc", "iabcx"]), padded.clone());
    let expected = [("ia", "stop"), ("i", "stop"), ("i.-----", "length"), ("ixyzxyz", "length")];
    assert_eq!(choices(&stopped), expected);
    assert_eq!((stopped.usage.completion_tokens, stopped.met_stop_string), (28, true));
    assert!(!result(json!([""]), padded.clone()).met_stop_string);

    // A match that begins earlier can end in the padding, or in what follows if none is made.
    assert_eq!(choices(&result(json!(["bc", "abc-"]), padded))[1], ("i", "stop"));
    assert_eq!(choices(&result(json!(["bc", "abcx"]), json!({})))[1], ("i", "stop"));
}

#[test]
fn only_empty_stop_strings_go_with_beams() {
    let beams = |strings| {
        let config = json!({"num_beams": 2, "stop_strings": strings});
        prepared(strict(json!({"generation_config": config})), json!({})).map(drop)
    };
    assert_eq!(beams([""]), Ok(()));
    assert_eq!(beams(["a"]).unwrap_err().kind, Execution);
}
