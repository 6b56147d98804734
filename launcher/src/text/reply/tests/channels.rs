//! Replies in the harmony format.

use super::formats::{read, syntax};
use super::*;
use crate::text::reply::format::HARMONY;

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const FINAL: &str = "<|channel|>final<|message|>";
const CALL: &str = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>";
const NEXT: &str = "<|end|><|start|>assistant";

#[test]
fn each_message_goes_where_its_channel_says() {
    let preamble = "<|channel|>commentary<|message|>";
    for (text, expected) in [
        (format!("{ANALYSIS}a{NEXT}{FINAL}b"), vec![reasoning("a"), content("b")]),
        (format!("{ANALYSIS}a{NEXT}{ANALYSIS}b<|end|>"), vec![reasoning("a\n\nb")]),
        (format!("{preamble}a{NEXT}{FINAL}b<|return|>"), vec![content("a\n\nb")]),
        (format!("{preamble}a{NEXT}{CALL}{{\"count\": 1}}"), vec![content("a"), counted()]),
        (format!("{CALL}{NEXT}{ANALYSIS}a"), vec![call("{}"), reasoning("a")]),
        ("<|channel|>final <|constrain|>json<|message|>[1]".into(), vec![content("[1]")]),
        // The end of a message, or all that starts one, may be missing, and a channel repeated.
        (format!("{ANALYSIS}a{FINAL}b"), vec![reasoning("a"), content("b")]),
        (format!("<|channel|>commentary to=assistant{ANALYSIS}a"), vec![reasoning("a")]),
        ("to be".into(), vec![content("to be")]),
    ] {
        assert_eq!(read(&HARMONY, &text), expected, "{text}");
    }
}

#[test]
fn a_marker_without_a_header_is_text() {
    let words = "Use <|end|> and <|start|>, then <|channel|> before <|message|>. Or <|channel|>";
    let text = format!("{ANALYSIS}{words}{NEXT}{FINAL}{words}");
    assert_eq!(read(&HARMONY, &text), [reasoning(words), content(words)]);
    let arguments = json!({"text": format!("{NEXT}{FINAL}")}).to_string();
    assert_eq!(read(&HARMONY, &format!("{CALL}{arguments}")), [call(&arguments)]);
}

#[test]
fn a_broken_call_is_content() {
    for (arguments, sent) in [("{1}", Some("{1")), ("{} a", Some("{")), ("print(1)", None)] {
        let text = format!("{CALL}{arguments}");
        let expected = Vec::from_iter(sent.map(call).into_iter().chain([content(&text)]));
        assert_eq!(read(&HARMONY, &text), expected);
    }
    let text = format!("{CALL}{{}}");
    let without_tools = ReplyParser::new(ReplySyntax { tools: Vec::new(), ..syntax(&HARMONY) });
    assert_eq!(joined(without_tools, &[&text], ReplyEnd::Eos), [content(&text)]);
}

#[test]
fn a_header_that_is_cut_off_is_left_out() {
    for rest in [NEXT.to_owned(), format!("{NEXT}<|channel|>"), format!("{NEXT}<|channel|>final")] {
        let (parser, text) = (ReplyParser::new(syntax(&HARMONY)), format!("{ANALYSIS}a{rest}"));
        assert_eq!(joined(parser, &[&text], ReplyEnd::Length), [reasoning("a")]);
    }
}

#[test]
fn stop_strings_skip_the_reasoning_and_the_headers() {
    let parser = ReplyParser::new(syntax(&HARMONY)).with_stops(["na".to_owned()].into());
    let text = format!("{ANALYSIS}na{NEXT}{FINAL}banal{NEXT}{ANALYSIS}b");
    assert_eq!(joined(parser, &[&text], ReplyEnd::Eos), [reasoning("na"), content("ba")]);
}
