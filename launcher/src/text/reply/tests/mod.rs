//! Tests of splitting replies into reasoning, content and tool calls.

mod channels;
mod formats;
mod properties;
mod repairs;
mod streaming;
mod unquoted;

use serde_json::{Value, json};

use super::*;

const PROMPT: ReplyStart = ReplyStart::Fresh;
const THINKING_PROMPT: ReplyStart = ReplyStart::Reasoning;
const HERMES: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"count\": 1}}\n</tool_call>";
const XML: &str =
    "<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>";

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Reasoning(String),
    Content(String),
    ToolCall { name: String, arguments: String },
}

fn tools() -> Vec<ToolSchema> {
    let parameters = json!({
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "list": {"type": ["array", "null"]},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"$ref": "#/$defs/code"},
        },
        "$defs": {"code": {"oneOf": [{"enum": ["1", "2"]}, {"$ref": "#/$defs/code"}]}},
    });
    vec![ToolSchema { name: "f".into(), parameters, is_enforced: false }]
}

fn parser(start: ReplyStart) -> ReplyParser {
    ReplyParser::new(ReplySyntax { start, tools: tools(), ..ReplySyntax::default() })
}

/// What a client has after a reply that comes in `parts`.
fn received(mut parser: ReplyParser, parts: &[&str], reason: ReplyEnd) -> Vec<Piece> {
    let mut deltas: Vec<_> = parts.iter().flat_map(|part| parser.push(part)).collect();
    deltas.extend(parser.finish(reason));
    let (mut pieces, mut broken) = (Vec::new(), Vec::new());
    for (index, delta) in deltas.iter().cloned().enumerate() {
        match (pieces.last_mut(), delta) {
            (Some(Piece::ToolCall { arguments, .. }), ReplyDelta::Arguments(text)) => {
                *arguments += &text;
            }
            (Some(Piece::ToolCall { .. }), ReplyDelta::BrokenCall) => {
                assert!(matches!(deltas[index + 1], ReplyDelta::Content(_)), "{deltas:?}");
                broken.push(pieces.len() - 1);
            }
            (_, ReplyDelta::Arguments(_) | ReplyDelta::BrokenCall) => panic!("{deltas:?}"),
            (_, ReplyDelta::Reasoning(text)) => pieces.push(Piece::Reasoning(text)),
            (_, ReplyDelta::Content(text)) => pieces.push(Piece::Content(text)),
            (_, ReplyDelta::ToolCall { name }) => {
                pieces.push(Piece::ToolCall { name, arguments: String::new() });
            }
        }
    }
    for (index, piece) in pieces.iter().enumerate() {
        if let Piece::ToolCall { arguments, .. } = piece {
            let is_whole = serde_json::from_str::<Value>(arguments).is_ok();
            assert_eq!(is_whole, !broken.contains(&index), "{arguments}");
        }
    }
    with_neighbours_joined(pieces)
}

fn with_neighbours_joined(mut pieces: Vec<Piece>) -> Vec<Piece> {
    pieces.dedup_by(|next, last| match (last, next) {
        (Piece::Reasoning(last), Piece::Reasoning(next))
        | (Piece::Content(last), Piece::Content(next)) => {
            last.push_str(next);
            true
        }
        _ => false,
    });
    pieces
}

/// The same without the calls that were left unfinished, which no client can run.
fn joined(parser: ReplyParser, parts: &[&str], reason: ReplyEnd) -> Vec<Piece> {
    let mut pieces = received(parser, parts, reason);
    pieces.retain(|piece| match piece {
        Piece::ToolCall { arguments, .. } => {
            assert!(arguments.starts_with('{'), "{arguments}");
            serde_json::from_str::<Value>(arguments).is_ok()
        }
        _ => true,
    });
    with_neighbours_joined(pieces)
}

fn split(start: ReplyStart, text: &str) -> Vec<Piece> {
    joined(parser(start), &[text], ReplyEnd::Eos)
}

fn cut_off(start: ReplyStart, text: &str) -> Vec<Piece> {
    joined(parser(start), &[text], ReplyEnd::Length)
}

fn stopped(start: ReplyStart, text: &str, stop: &str) -> Vec<Piece> {
    joined(parser(start).with_stops([stop.to_owned()].into()), &[text], ReplyEnd::Eos)
}

fn reasoning(text: &str) -> Piece {
    Piece::Reasoning(text.into())
}

fn content(text: &str) -> Piece {
    Piece::Content(text.into())
}

fn call(arguments: &str) -> Piece {
    Piece::ToolCall { name: "f".into(), arguments: arguments.into() }
}

fn counted() -> Piece {
    call(r#"{"count": 1}"#)
}

#[test]
fn thinking_is_opened_by_the_answer_or_the_prompt() {
    let both = [reasoning("a\n\nb"), content("c \n")];
    assert_eq!(split(PROMPT, "\n<think>\na\n\nb\n</think>\n\nc \n"), both);
    assert_eq!(split(THINKING_PROMPT, "a\n\nb\n</think>\n\nc \n"), both);
    assert_eq!(split(PROMPT, "<think>\n\n</think>\n\nc"), [content("c")]);
    assert_eq!(split(PROMPT, "c"), [content("c")]);
}

#[test]
fn a_continued_message_keeps_its_first_spaces() {
    assert_eq!(split(ReplyStart::MidReasoning, " a</think> b"), [reasoning(" a"), content("b")]);
    assert_eq!(split(ReplyStart::MidAnswer, " <think>a"), [content(" <think>a")]);
}

#[test]
fn thinking_that_never_ends_is_all_reasoning() {
    let text = format!("a {HERMES} </thi");
    assert_eq!(split(THINKING_PROMPT, &text), [reasoning(&text)]);
}

#[test]
fn doubled_thinking_tags_are_dropped() {
    let text = "<think>\na\n</think>\n</think>\n\nb";
    assert_eq!(split(THINKING_PROMPT, text), [reasoning("a"), content("b")]);
}

#[test]
fn calls_that_end_unclosed_thinking_are_calls() {
    for whole in [HERMES, XML] {
        let text = format!("a\n\n{whole}\n{whole}\n");
        assert_eq!(split(THINKING_PROMPT, &text), [reasoning("a"), counted(), counted()]);
        assert_eq!(split(PROMPT, &format!("<think>{whole}")), [counted()]);
        assert_eq!(cut_off(THINKING_PROMPT, &text), [reasoning(&text)]);

        let draft = format!("a\n{whole}\nNo, again.");
        let text = format!("{draft}\n{whole}");
        assert_eq!(split(THINKING_PROMPT, &text), [reasoning(&draft), counted()]);
    }
}

#[test]
fn a_call_in_thinking_that_closes_is_only_mentioned() {
    for whole in [HERMES, XML] {
        for mention in (1..=whole.len()).map(|end| whole[..end].trim_end()) {
            for close in ["\n</think>\n\n", "</think>"] {
                let text = format!("{mention}{close}b");
                let expected = [reasoning(mention), content("b")];
                assert_eq!(split(THINKING_PROMPT, &text), expected, "{text}");
                let text = format!("{mention}{close}\n{whole}");
                assert_eq!(
                    split(THINKING_PROMPT, &text),
                    [reasoning(mention), counted()],
                    "{text}"
                );
            }
        }
    }
}

#[test]
fn an_argument_in_unclosed_thinking_may_name_its_tag() {
    let hermes = HERMES.replace("\"count\": 1", "\"text\": \"a </think> b\"");
    for text in [hermes, XML.replace("count>\n1", "text>\na </think> b")] {
        assert_eq!(split(THINKING_PROMPT, &text), [call(r#"{"text": "a </think> b"}"#)]);
    }
}

#[test]
fn stop_strings_apply_to_the_answer_alone() {
    let text = "a\n\nb\n</think>\n\nc\n\nd";
    let expected = [reasoning("a\n\nb"), content("c")];
    assert_eq!(stopped(THINKING_PROMPT, text, "\n\n"), expected);
    assert_eq!(stopped(PROMPT, &format!("\n\n<think>\n\n{text}"), "\n\n"), expected);
    assert_eq!(stopped(THINKING_PROMPT, "a</think>bc", "ab"), [reasoning("a"), content("bc")]);
    assert_eq!(stopped(THINKING_PROMPT, &format!("a\n{XML}"), "\n"), [reasoning("a"), counted()]);

    let mut parser = parser(THINKING_PROMPT).with_stops(["b".to_owned()].into());
    for (text, is_stopped) in [("ab", false), ("</think>a", false), ("b", true)] {
        parser.push(text);
        assert_eq!(parser.is_stopped(), is_stopped);
    }
}

#[test]
fn a_plain_completion_has_no_thinking() {
    let parser = ReplyParser::default().with_stops(["b".to_owned()].into());
    assert_eq!(joined(parser, &[" <think>a b"], ReplyEnd::Length), [content(" <think>a ")]);
}

#[test]
fn a_stop_string_leaves_a_whole_call_or_none() {
    for whole in [HERMES, XML] {
        assert_eq!(stopped(PROMPT, whole, "</tool_call>"), [counted()]);
        assert_eq!(stopped(PROMPT, &format!("{whole}\n\n{whole}"), "\n\n"), [counted()]);
        assert_eq!(stopped(PROMPT, whole, "1"), [content(whole.split_once('1').unwrap().0)]);
    }
    let start = "<tool_call>\n<function=f>\n<parameter=text>\n<function>\n</function>";
    assert_eq!(stopped(PROMPT, &format!("{start}\n\nmore"), "\n\n"), [content(start)]);
}

#[test]
fn tags_out_of_place_are_content() {
    for text in [" a <think>b</think> ", "</think>a", "a </tool_call>", "<thin", " \n"] {
        assert_eq!(split(PROMPT, text), [content(text)]);
    }
    let without_tools = ReplyParser::new(ReplySyntax::default());
    assert_eq!(joined(without_tools, &[HERMES], ReplyEnd::Eos), [content(HERMES)]);
}

#[test]
fn calls_lose_the_whitespace_around_them() {
    assert_eq!(split(PROMPT, &format!("\n{HERMES}\n{XML}\n")), [counted(), counted()]);
    assert_eq!(
        split(THINKING_PROMPT, &format!("a</think>\n\nb\n\n{XML}\nc")),
        [reasoning("a"), content("b"), counted(), content("\nc")]
    );
    assert_eq!(split(PROMPT, &format!("{HERMES}\nc")), [counted(), content("c")]);
}

#[test]
fn hermes_arguments_keep_their_raw_text() {
    let raw = r#"{ "text":"\\\"</tool_call><tool_call>é", "count": 123456789012345678901234 }"#;
    for (body, arguments) in [
        (format!(r#"{{"id": 7,"arguments" : {raw} , "name": "f"}}"#), raw),
        (r#"{"name": "f", "arguments": "{\"count\": 1}"}"#.into(), r#"{"count": 1}"#),
        (r#"{"name": "f"}"#.into(), "{}"),
    ] {
        assert_eq!(split(PROMPT, &format!("<tool_call>{body}</tool_call>")), [call(arguments)]);
    }
}

#[test]
fn xml_values_are_typed_by_the_schema() {
    for (key, text, value) in [
        ("text", "7", json!("7")),
        ("text", "  \"a\"\n</tool_call>\n", json!("  \"a\"\n</tool_call>\n")),
        ("text", "", json!("")),
        ("count", "7", json!(7)),
        ("count", "seven", json!("seven")),
        ("flag", "True", json!(true)),
        ("flag", "false", json!(false)),
        ("list", "[1, \"a\"]", json!([1, "a"])),
        ("maybe", "None", json!(null)),
        ("maybe", "7", json!("7")),
        ("code", "1", json!("1")),
        ("unknown", "{\"a\": 1}", json!({"a": 1})),
    ] {
        let answer = XML.replace("count>\n1", &format!("{key}>\n{text}"));
        let deltas = split(PROMPT, &answer);
        let [Piece::ToolCall { arguments, .. }] = &deltas[..] else { panic!("{deltas:?}") };
        assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({key: value}));
    }
}

#[test]
fn a_malformed_call_is_content_and_spares_the_next() {
    for broken in [
        "a <tool_call> b",
        "a\n<tool_call>\n{\"name\": \"f\"\n</tool_call>",
        "<tool_call>\n{\"name\": \"f}\n</tool_call>",
        "<tool_call>{\"name\": \"f\", \"arguments\": [1]}</tool_call>",
        "<tool_call>{\"name\": \"f\", \"parameters\": {\"count\": 1}}</tool_call>",
        "<tool_call><function=f>a</function></tool_call>",
        "<tool_call><function=></function></tool_call>",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"a}}\n</tool_call>",
        "<tool_call></tool_call>",
    ] {
        assert_eq!(split(PROMPT, &format!("{broken}\n{HERMES}")), [content(broken), counted()]);
    }
}
