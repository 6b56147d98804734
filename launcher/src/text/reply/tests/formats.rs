//! The formats of the families other than Qwen. In these replies `@` stands for the arguments.

use super::*;
use crate::text::prompt::fixtures;
use crate::text::reply::format::*;

const ARGUMENTS: &str = r#"{"text": "a [TOOL_CALLS] <|/tool_call|> ``` }", "list": [1, {}]}"#;
const R1_CALL: &str =
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n@\n```<｜tool▁call▁end｜>";

pub fn syntax(calls: &'static CallFormat) -> ReplySyntax {
    ReplySyntax { calls, think: calls.usual_think(), tools: tools(), ..ReplySyntax::default() }
}

/// Checks too that it makes no difference if the text comes a character at a time.
pub fn read(calls: &'static CallFormat, text: &str) -> Vec<Piece> {
    let (parser, text) = (ReplyParser::new(syntax(calls)), text.replace('@', ARGUMENTS));
    let characters: Vec<_> = text.split_inclusive(|_| true).collect();
    let whole = received(parser.clone(), &[&text], ReplyEnd::Eos);
    assert_eq!(received(parser, &characters, ReplyEnd::Eos), whole, "{text}");
    whole
}

#[test]
fn each_family_s_calls_are_read_and_stream() {
    let r1 = format!("<｜tool▁calls▁begin｜>{R1_CALL}\n{R1_CALL}<｜tool▁calls▁end｜>");
    let v3 = "<｜tool▁call▁begin｜>f<｜tool▁sep｜>@<｜tool▁call▁end｜>";
    let replies: [(&'static CallFormat, &str); 18] = [
        (&HARMONY, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>@"),
        (&HARMONY, " to=functions.f<|channel|>commentary json<|message|>@<|call|>"),
        (&HARMONY, "<|channel|>analysis to=functions.f<|channel|>commentary<|message|>@"),
        (&GLM_4_5, r#"<tool_call>{"name": "f", "arguments": @}</tool_call>"#),
        (&LLAMA, r#"{"name": "f", "parameters": @}"#),
        (&LLAMA, r#"<|python_tag|>{"type": "function", "name": "f", "parameters": @}"#),
        (&LLAMA, r#"{"name": "f", "parameters": @}; {"name": "f", "arguments": @}"#),
        (&LLAMA, "\n{\"name\":\"f\",\"parameters\":@}\n{\"name\":\"f\",\"parameters\":@}\n"),
        (&MISTRAL_LIST, r#"[TOOL_CALLS][{"name": "f", "arguments": @, "id": "abcDEF123"}]"#),
        (
            &MISTRAL_LIST,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": @}, {"name": "f", "arguments": @}]"#,
        ),
        (&MISTRAL_ARGS, "[TOOL_CALLS]f[ARGS]@[TOOL_CALLS]f[ARGS]@"),
        (&MISTRAL_ARGS, "[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]@"),
        (
            &PHI_4_MINI,
            r#"<|tool_call|>[{"name":"f","arguments":@},{"name":"f","arguments":@}]<|/tool_call|>"#,
        ),
        (&PHI_4_MINI, r#"<|tool_call|>{"name": "f", "parameters": @}"#),
        (&DEEPSEEK_R1, &r1),
        (&DEEPSEEK_R1, &r1.replace("tool▁calls▁begin", "tool_calls_begin")),
        (&DEEPSEEK_R1, "<｜tool▁calls▁begin｜>function<｜tool▁sep｜>f\n@"),
        (&DEEPSEEK_V3_1, &format!("<｜tool▁calls▁begin｜>{v3}{v3}<｜tool▁calls▁end｜>")),
    ];
    for (format, text) in replies {
        assert_eq!(read(format, text), vec![call(ARGUMENTS); text.matches('@').count()], "{text}");
        let start = format!("{}{}", text.split('@').next().unwrap(), &ARGUMENTS[..11]);
        let deltas = ReplyParser::new(syntax(format)).push(&start);
        assert_eq!(deltas.last(), Some(&ReplyDelta::Arguments(ARGUMENTS[..11].into())), "{text}");
    }
}

#[test]
fn words_and_reasoning_may_come_first() {
    let expected = [reasoning("a"), content("b"), call(ARGUMENTS)];
    let text = format!("<think>a</think>\n\nb\n<｜tool▁calls▁begin｜>{R1_CALL}");
    assert_eq!(read(&DEEPSEEK_R1, &text), expected);
    let text = r#"<think>a</think>b <|python_tag|>{"name": "f", "parameters": @}"#;
    assert_eq!(read(&LLAMA, text), expected);

    let parser = ReplyParser::new(syntax(&MISTRAL_ARGS));
    let parts = ["[THINK]a[/THI", "NK]b[TOOL_CALLS]f[ARGS]", ARGUMENTS];
    assert_eq!(received(parser, &parts, ReplyEnd::Eos), expected);
}

#[test]
fn what_only_looks_like_a_call_is_content() {
    let replies: [(&'static CallFormat, &str); 9] = [
        (&LLAMA, r#"{"name": "Bob", "parameters": {}}"#),
        (&LLAMA, r#"{"age": 7, "name": "f"}"#),
        (&LLAMA, r#"Write {"name": "f", "parameters": {}}"#),
        (&LLAMA, "<|python_tag|>print({1: 2})"),
        (&LLAMA, super::HERMES),
        (&MISTRAL_LIST, r#"[{"name": "f", "arguments": {}}]"#),
        (&MISTRAL_LIST, "[TOOL_CALLS][1, 2]"),
        (&MISTRAL_ARGS, "[TOOL_CALLS] opens a call, as { does an object"),
        (&DEEPSEEK_R1, "f\n```json\n{}\n```"),
    ];
    for (format, text) in replies {
        assert_eq!(read(format, text), [content(text)]);
    }
    let deltas = ReplyParser::new(syntax(&LLAMA)).push(r#"{"name": "Bob", "#);
    assert_eq!(deltas, [ReplyDelta::Content(r#"{"name": "Bob","#.into())]);
}

#[test]
fn a_list_s_object_that_closes_too_early_is_no_call() {
    let text = r#"[TOOL_CALLS][{"name": "f", "arguments": {"count": 1}}, "text": "a"}}]"#;
    assert_eq!(read(&MISTRAL_LIST, text), [call(r#"{"count": 1"#), content(text)]);
}

#[test]
fn markers_that_are_special_tokens_reach_the_parser() {
    let special = ["[TOOL_CALLS]", "[ARGS]", "[INST]"];
    let tokenizer = fixtures::sentencepiece(json!({"additional_special_tokens": special}));
    let [opener, separator, other] = special.map(|it| vec![tokenizer.special_token(it).unwrap()]);
    let bytes = fixtures::bytes;
    let tokens = [bytes(" é"), other, opener, bytes("f"), separator, bytes("{}")].concat();
    let parser = ReplyParser::new(syntax(&MISTRAL_ARGS));
    let mut decoder = ReplyDecoder::new(&tokenizer, &[fixtures::EOS], Some(parser), [].into());
    let mut deltas = Vec::new();
    for token in tokens.into_iter().chain([fixtures::EOS]) {
        decoder.push(token).unwrap().into_iter().for_each(|delta| delta.add_to(&mut deltas));
    }
    let (name, arguments) = ("f".into(), ReplyDelta::Arguments("{}".into()));
    assert_eq!(deltas, [ReplyDelta::Content("é".into()), ReplyDelta::ToolCall { name }, arguments]);
    assert_eq!(decoder.finish_reason(), Some(&FinishReason::ToolCalls));
}

#[test]
fn only_a_whole_call_is_a_reason_to_finish() {
    let tokenizer = fixtures::byte_level(json!({}));
    let (whole, broken) = ("[TOOL_CALLS]f[ARGS]{\"text\": \"a\nb\"}", "[TOOL_CALLS]f[ARGS]{1}");
    for (text, expected) in [
        (whole.to_owned(), FinishReason::ToolCalls),
        (broken.to_owned(), FinishReason::Eos),
        (format!("{whole}{broken}"), FinishReason::ToolCalls),
        (whole.replace('b', "!"), FinishReason::StopString("!".into())),
    ] {
        let (parser, stops) = (ReplyParser::new(syntax(&MISTRAL_ARGS)), ["!".to_owned()].into());
        let mut decoder = ReplyDecoder::new(&tokenizer, &[fixtures::EOS], Some(parser), stops);
        for token in fixtures::bytes(&text).into_iter().chain([fixtures::EOS]) {
            decoder.push(token).unwrap();
        }
        assert_eq!(decoder.finish_reason(), Some(&expected), "{text}");
    }
}
