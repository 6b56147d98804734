//! LLM tasks, from their JSON to a job and from its tokens to a result.

use crynux_protocol::description::DType;
use crynux_protocol::job::{Job, SamplingFilters, TokenRules};
use serde_json::{Value, json};

use super::Executor::{Classic, TensorParallel};
use super::TaskErrorKind::{ArgsInvalid, Execution};
use super::*;
use crate::text::generation::GenerationDefaults;
use crate::text::prompt::Tokenizer;
use crate::text::prompt::fixtures::{self, BOS, EOS, bytes};

pub(super) fn parse(fields: Value) -> Result<LlmTask, TaskError> {
    let mut task = json!({"model": "a/b", "messages": [{"role": "user", "content": "hi"}]});
    task.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    LlmTask::parse(&task.to_string())
}

pub(super) fn defaults(values: Value) -> GenerationDefaults {
    GenerationDefaults::load(fixtures::folder(&[("generation_config.json", values)]).path())
        .unwrap()
}

pub(super) fn with_template(template: impl Into<Value>) -> Tokenizer {
    fixtures::byte_level(json!({"chat_template": template.into()}))
}

fn job(fields: Value, model: Value) -> Result<Job, TaskError> {
    Ok(prepare(&parse(fields)?, &fixtures::byte_level(json!({})), &defaults(model), Classic)?
        .request
        .job)
}

pub(super) fn prompt(tokenizer: &Tokenizer, fields: Value) -> Result<String, TaskError> {
    let prepared = prepare(&parse(fields)?, tokenizer, &defaults(json!({})), Classic)?;
    Ok(tokenizer.decode(&prepared.job().prompt).unwrap())
}

#[test]
fn the_unused_copy_of_a_repeated_key_is_named() {
    let task = r#"{"model": "a/b", "messages": [], "seed": 1, "seed": 2, "tools": [{"a": 1}]}"#;
    let mut ignored = Vec::new();
    LlmTask::parse_reporting_ignored(task, &mut |key| ignored.push(key)).unwrap();
    assert_eq!(ignored, ["a repeated seed"]);
}

#[test]
fn a_tasks_version_chooses_its_release() {
    let release = |version| parse(json!({"version": version})).map(|task| task.release.version);
    assert_eq!(parse(json!({})).unwrap().release.version, "3.5.0");
    assert_eq!(["3.0.0", "3.7.0"].map(release), ["3.5.0", "3.8.0"].map(Ok));
    let newer = release("3.9.0").unwrap_err();
    assert!(newer.kind == Execution && newer.detail.ends_with("3.8.0 is not supported"), "{newer}");
}

#[test]
fn only_what_the_stock_schema_refuses_is_invalid() {
    let block = |block: Value| json!({"messages": [{"content": [block]}]});
    let config = |config: Value| json!({"generation_config": config});
    let cases = [
        (json!({"model": ""}), ArgsInvalid, "model"),
        (json!({"messages": [{"role": "secret"}], "seed": "1"}), ArgsInvalid, "messages[0].role"),
        (json!({"dtype": null}), ArgsInvalid, "dtype"),
        (json!({"seed": 5.5}), ArgsInvalid, "seed"),
        (json!({"quantize_bits": 4.0}), ArgsInvalid, "quantize_bits"),
        (json!({"tools": ["secret"]}), ArgsInvalid, "tools[0]"),
        (config(json!({"top_k": null})), ArgsInvalid, "generation_config.top_k"),
        (block(json!({"type": "text", "text": ""})), ArgsInvalid, "content[0].text"),
        (block(json!({"type": "text", "text": "a", "secret": 1})), ArgsInvalid, "content[0]"),
        (block(json!({"type": "image", "base64": "secret"})), ArgsInvalid, "base64"),
        (block(json!({"type": "image", "base64": "secret=="})), Execution, "image"),
        (json!({"messages": []}), Execution, "messages"),
        (json!({"messages": [{}]}), Execution, "empty"),
        (json!({"seed": "5."}), ArgsInvalid, "seed"),
        (json!({"seed": "9".repeat(60)}), Execution, "seed"),
        (json!({"seed": -1}), Execution, "seed"),
        (json!({"seed": 1_u64 << 32}), Execution, "seed"),
        (json!({"quantize_bits": 4}), Execution, "quantize_bits"),
        (config(json!({"do_sample": 2})), ArgsInvalid, "do_sample"),
        (config(json!({"stop_strings": ["secret".repeat(200)]})), Execution, "stop_strings"),
        (config(json!({"stop_strings": ["secret"], "num_beams": 2})), Execution, "stop_strings"),
        (block(json!({"type": "image", "base64": "AAAA="})), Execution, "padding"),
        (config(json!({"num_beams": 0})), Execution, "num_beams"),
        (config(json!({"num_beams": 2, "num_return_sequences": 3})), Execution, "num_beams"),
        (config(json!({"max_new_tokens": 0})), Execution, "max_new_tokens"),
        (config(json!({"repetition_penalty": 0})), Execution, "repetition_penalty"),
        (config(json!({"num_return_sequences": 2})), Execution, "num_return_sequences"),
        (config(json!({"do_sample": true, "temperature": 0})), Execution, "temperature"),
        (config(json!({"do_sample": true, "top_k": -1})), Execution, "top_k"),
        (config(json!({"do_sample": true, "top_p": -0.1})), Execution, "top_p"),
        (config(json!({"do_sample": true, "min_p": 1.1})), Execution, "min_p"),
        (config(json!({"do_sample": true, "typical_p": 0})), Execution, "typical_p"),
    ];
    for (fields, kind, named) in cases {
        let error = job(fields.clone(), json!({})).expect_err(named);
        assert_eq!(error.kind, kind, "{fields}: {error}");
        assert!(error.detail.contains(named) && !error.detail.contains("secret"), "{error}");
    }
}

#[test]
fn a_task_past_a_limit_is_not_called_invalid() {
    let kind = |value: String| {
        let task = format!(r#"{{"model": "a", "messages": [], "unknown": {value}}}"#);
        LlmTask::parse(&task).err().map(|error| error.kind)
    };
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(kind(nested(127)), None);
    assert_eq!(kind(nested(128)), Some(Execution));
    assert_eq!(kind("[".repeat(1 << 20)), Some(Execution));
    assert_eq!(kind(format!("[{}0]", "0,".repeat(2_000_000))), Some(Execution));
    assert_eq!(kind(" ".repeat(MAX_TASK_BYTES as usize)), Some(Execution));
}

#[test]
fn numbers_reach_a_template_as_python_holds_them() {
    let tokenizer = with_template("{{ x }} {{ x|tojson }}");
    let shown = |value: &str| {
        let task =
            format!(r#"{{"model": "a", "messages": [{{}}], "template_args": {{"x": {value}}}}}"#);
        let job = prepare(&LlmTask::parse(&task)?, &tokenizer, &defaults(json!({})), Classic)?
            .request
            .job;
        Ok::<_, TaskError>(tokenizer.decode(&job.prompt).unwrap())
    };
    assert_eq!(
        shown("[-0, -0.0, 1e2, NaN, -1e999, 18446744073709552000]").unwrap(),
        "[0, -0.0, 100.0, nan, -inf, 18446744073709552000] \
         [0, -0.0, 100.0, NaN, -Infinity, 18446744073709552000]"
    );
    assert_eq!(shown(&"9".repeat(40)).unwrap_err().kind, Execution);
}

#[test]
fn rows_end_at_their_own_stop_strings_and_the_job_at_the_last() {
    let tokenizer = fixtures::byte_level(json!({}));
    let task = parse(json!({"generation_config": {"do_sample": true, "num_return_sequences": 3}}));
    let model = defaults(json!({"stop_strings": "b", "eos_token_id": 46, "pad_token_id": 98}));
    let prepared = prepare(&task.unwrap(), &tokenizer, &model, Classic).unwrap();
    let mut stop_condition = prepared.clone().request.take_request().stop_condition.unwrap();
    assert_eq!(
        ["b.a", "xba", "ybb"].map(|step| stop_condition(&bytes(step))),
        [false, false, true]
    );

    let result = prepared.result(&["bxy", ".bb", "aab"].map(bytes), &tokenizer).unwrap();
    let choices: Vec<_> = (result.choices.iter())
        .map(|choice| (choice.content.as_str(), choice.finish_reason.name()))
        .collect();
    assert_eq!(choices, [("b", "stop"), (".bb", "length"), ("aab", "stop")]);
    assert_eq!(result.usage.completion_tokens, 9);
}

#[test]
fn the_task_overrides_the_model_which_overrides_transformers() {
    let model = json!({"do_sample": true, "temperature": 0.7, "top_p": 0.8, "min_p": 0.1, "top_k": null,
        "max_new_tokens": 5, "num_return_sequences": 2, "eos_token_id": [7, 8]});
    let merged =
        job(json!({"generation_config": {"top_p": 1.5, "temperature": 2}}), model.clone()).unwrap();
    let draw = SamplingFilters {
        temperature: Some(2.0),
        top_k: Some(50),
        min_p: Some(0.1),
        ..SamplingFilters::default()
    };
    assert_eq!(merged.sampling.draw, Some(draw));
    assert_eq!((merged.max_new_tokens, merged.rows, merged.eos_tokens), (256, 1, vec![7, 8]));
    let greedy = json!({"generation_config": {"do_sample": false, "temperature": 0, "num_return_sequences": 0}});
    assert_eq!(job(greedy, model).unwrap().sampling, Default::default());
    assert_eq!(parse(json!({"dtype": "auto"})).unwrap().dtype, None);
    assert_eq!(parse(json!({"dtype": "bfloat16"})).unwrap().dtype, Some(DType::BFloat16));
}

#[test]
fn the_model_can_ban_and_force_tokens_but_nothing_is_ignored() {
    let model = json!({"eos_token_id": 7, "bad_words_ids": [[7], [7, 1], [2]], "no_repeat_ngram_size": 3,
        "min_length": 99, "min_new_tokens": 4, "forced_bos_token_id": 5, "forced_eos_token_id": 7,
        "suppress_tokens": [8], "begin_suppress_tokens": [9], "guidance_scale": 1.0, "top_h": 0.5});
    let expected = TokenRules {
        no_repeat_ngram: Some(3),
        bad_words: vec![vec![7, 1], vec![2]],
        min_length: 7,
        forced: vec![(258, vec![7])],
        suppressed: vec![8],
        suppressed_at: Some((3, vec![9])),
    };
    assert_eq!(job(json!({}), model.clone()).unwrap().sampling.rules, expected);
    let sampled = job(json!({"generation_config": {"do_sample": true}}), model);
    assert!(sampled.unwrap_err().detail.contains("top_h"));
}

#[test]
fn a_task_is_refused_settings_that_change_how_transformers_computes() {
    for model in [json!({"use_cache": false}), json!({"cache_implementation": "static"})] {
        assert_eq!(job(json!({}), model).unwrap_err().kind, Execution);
    }
}

#[test]
fn a_task_is_refused_settings_that_transformers_would_skip() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("generation_config.json");
    std::fs::write(file, "\u{feff}{\"eos_token_id\": 7}").unwrap();
    let model = GenerationDefaults::load(folder.path()).unwrap();
    let job = |task| prepare(&task, &fixtures::byte_level(json!({})), &model, Classic);
    assert!(job(parse(json!({})).unwrap()).unwrap_err().detail.contains("byte-order mark"));
}

#[test]
fn special_and_pad_tokens_follow_the_executor() {
    let tokenizer = with_template("{{ bos_token }}{{ messages[0].content }}");
    let model = defaults(json!({"eos_token_id": [7, EOS]}));
    let tokens = |task: &LlmTask, executor| {
        let job = prepare(task, &tokenizer, &model, executor).unwrap().request.job;
        (job.prompt, job.pad_token)
    };
    let task = parse(json!({})).unwrap();
    assert_eq!(tokens(&task, Classic), (vec![BOS, BOS, 104, 105], 7));
    assert_eq!(tokens(&task, TensorParallel), (vec![BOS, 104, 105], EOS));
}

#[test]
fn a_doubled_bos_can_end_the_prompt_early() {
    let tokenizer = with_template("{{ bos_token }}hii");
    let prepared =
        prepare(&parse(json!({})).unwrap(), &tokenizer, &defaults(json!({})), Classic).unwrap();
    let result = prepared.result(&[bytes("x")], &tokenizer).unwrap();
    assert_eq!(result.choices[0].content, "ix");
    assert_eq!(result.usage, Usage { prompt_tokens: 4, completion_tokens: 2, total_tokens: 6 });
}

#[test]
fn templates_see_known_keys_in_the_schemas_order() {
    let blocks = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let messages = json!({"messages": [{"tool_calls": null, "name": "n", "content": blocks, "role": "tool"}, {}, {"content": "c"}]});
    let seen = "[{'role': 'tool', 'content': 'ab', 'tool_calls': None}, {}, {'content': 'c'}]";
    assert_eq!(prompt(&with_template("{{ messages }}"), messages.clone()).unwrap(), seen);
    assert_eq!(prompt(&with_template(Value::Null), messages).unwrap(), "ab\n\nc");
}

#[test]
fn template_args_pick_the_template_and_are_retried_singly() {
    let tokenizer = with_template(json!([
        {"name": "default", "template": "{{ add_generation_prompt }} {{ a|default('') + b|default('') }}"},
        {"name": "tool_use", "template": "{{ tools }}"},
    ]));
    let with_args = |args: Value| prompt(&tokenizer, json!({"template_args": args}));
    assert_eq!(prompt(&tokenizer, json!({"tools": []})).unwrap(), "[]");
    assert_eq!(with_args(json!({"a": "x", "add_generation_prompt": false})).unwrap(), "False x");
    assert_eq!(
        with_args(json!({"a": 1, "b": "y", "add_generation_prompt": false})).unwrap(),
        "True y"
    );
    assert_eq!(with_args(json!({"messages": []})).unwrap(), "True ");
    assert_eq!(with_args(json!({"chat_template": "tool_use"})).unwrap(), "None");
    let raised =
        with_args(json!({"chat_template": "{{ raise_exception('secret') }}"})).unwrap_err();
    assert!(!raised.detail.contains("secret"));
}

#[test]
fn the_result_has_the_stock_bytes() {
    let tokenizer = fixtures::byte_level(json!({}));
    let prepared =
        prepare(&parse(json!({})).unwrap(), &tokenizer, &defaults(json!({})), Classic).unwrap();
    let stopped = [bytes("\u{1c}é🚀\"/\u{7f}\u{8}\n"), vec![EOS]].concat();
    let padded = [vec![0xff, EOS], vec![BOS; 11]].concat();
    let expected = concat!(
        r#"{"model": "a/b", "choices": [{"finish_reason": "stop", "message": {"role": "assistant", "#,
        r#""content": "\u00e9\ud83d\ude80\"/\u007f\b"}, "index": 0}, {"finish_reason": "length", "#,
        r#""message": {"role": "assistant", "content": "\ufffd"}, "index": 1}], "#,
        r#""usage": {"prompt_tokens": 3, "completion_tokens": 26, "total_tokens": 29}}"#,
    );
    assert_eq!(prepared.result(&[stopped, padded], &tokenizer).unwrap().to_json(), expected);
}
