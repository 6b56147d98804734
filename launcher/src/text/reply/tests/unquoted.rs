//! The calls of GLM and Gemma, whose strings escape nothing.

use super::formats::{read, syntax};
use super::*;
use crate::text::reply::format::{GEMMA_4, GLM_4_5, GLM_4_7};

/// `[` and `]` stand for a call's tags, `(` and `=` for a key's, and `;` ends a value.
fn glm(text: &str) -> String {
    let tag = |character| match character {
        '[' => "<tool_call>".into(),
        ']' => "</tool_call>".into(),
        '(' => "<arg_key>".into(),
        '=' => "</arg_key><arg_value>".into(),
        ';' => "</arg_value>".into(),
        other => String::from(other),
    };
    text.chars().map(tag).collect()
}

/// `'` stands for a string's marker.
fn gemma(arguments: &str) -> String {
    format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('\'', "<|\"|>"))
}

fn text(value: &str) -> Piece {
    call(&format!(r#"{{"text": {}}}"#, json!(value)))
}

#[test]
fn glm_s_values_are_typed_by_the_schema() {
    let reply = glm("\n<think>a</think>\nb\n[f\n(text= 7\n;\n(count=7;\n]\n[f\n]");
    let both = call(r#"{"text": " 7\n", "count": 7}"#);
    let expected = [reasoning("a"), content("b"), both, call("{}")];
    assert_eq!(read(&GLM_4_5, &reply.replace("key><", "key>\n<")), expected);
    assert_eq!(read(&GLM_4_7, &reply), expected);
}

#[test]
fn glm_s_tags_inside_a_value_stay_there() {
    for value in ["a; b", "a] b", "[f(text=b;]", "a;", "</think>"].map(glm) {
        let reply = glm("[f(text=$;][f(count=1;]").replace('$', &value);
        assert_eq!(read(&GLM_4_7, &reply), [text(&value), counted()], "{reply}");
    }
}

#[test]
fn glm_s_call_may_lack_one_of_its_last_tags() {
    for reply in ["[f(count=1;[f(count=1;", "[f(count=1;][f(count=1]"] {
        assert_eq!(read(&GLM_4_7, &glm(reply)), [counted(), counted()], "{reply}");
    }
    for reply in ["[f(text=a(count=1;]", "[f(text=a][f(text=b;]", "[f(text=a;(text=b;]", "[ a b]"] {
        let (parser, reply) = (ReplyParser::new(syntax(&GLM_4_7)), glm(reply));
        assert_eq!(joined(parser, &[&reply], ReplyEnd::Eos), [content(&reply)]);
    }
}

#[test]
fn gemma_s_arguments_become_json() {
    for (arguments, json) in [
        ("{}", "{}"),
        ("{text:'a\"\\\n}<tool_call|>'}", r#"{"text": "a\"\\\n}<tool_call|>"}"#),
        ("{a b:[1.5,true,None,{'c':''}]}", r#"{"a b": [1.5, true, null, {"c": ""}]}"#),
        (r#"{ "text" : "a\"}" }"#, r#"{"text": "a\"}"}"#),
    ] {
        assert_eq!(read(&GEMMA_4, &gemma(arguments).repeat(2)), [call(json), call(json)]);
    }
    for arguments in ["{text:a}", "{text:'a}", "{count:1,count:2}", "{count:1},text:'a'}", " x"] {
        let (parser, reply) = (ReplyParser::new(syntax(&GEMMA_4)), gemma(arguments));
        assert_eq!(joined(parser, &[&reply], ReplyEnd::Eos), [content(&reply)]);
    }
}

#[test]
fn gemma_s_reasoning_loses_its_label() {
    let count = gemma("{count:1}");
    for (start, thought) in [("thought\na", "a"), ("a", "a"), ("though", "though")] {
        let reply = format!("<|channel>{start}<channel|>b{count}");
        assert_eq!(read(&GEMMA_4, &reply), [reasoning(thought), content("b"), counted()]);
    }
    assert_eq!(read(&GEMMA_4, "<|channel>thought\n<channel|>b"), [content("b")]);
    assert_eq!(
        read(&GEMMA_4, &format!("<|channel>thought\na{count}")),
        [reasoning("a"), counted()]
    );
}

#[test]
fn their_strings_stream() {
    let gemma = gemma("{count:1,text:'a b").replace("<tool_call|>", "");
    for (format, start) in [(&GLM_4_7, glm("[f(count=1;(text=a b")), (&GEMMA_4, gemma)] {
        let expected = ReplyDelta::Arguments(r#"{"count": 1, "text": "a b"#.into());
        assert_eq!(ReplyParser::new(syntax(format)).push(&start).last(), Some(&expected));
    }
}
