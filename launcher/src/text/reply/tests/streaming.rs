//! What a client gets while a call is being written, and if it is never finished.

use super::repairs::xml;
use super::*;

/// The arguments that have been sent once the model has written `text`.
fn sent(text: &str) -> String {
    let deltas = parser(PROMPT).push(text);
    match &deltas[..] {
        [] => String::new(),
        [ReplyDelta::ToolCall { name }, ReplyDelta::Arguments(text)] if name == "f" => text.clone(),
        _ => panic!("{deltas:?}"),
    }
}

#[test]
fn json_arguments_stream_but_for_their_last_brace() {
    let start = "<tool_call>\n{\"name\": \"f\", \"arguments\": ";
    assert_eq!(sent(start), "");
    let arguments = r#"{"text": "a } \" b", "list": [{"c": 1}]}"#;
    for end in 1..arguments.len() {
        assert_eq!(sent(&format!("{start}{}", &arguments[..end])), &arguments[..end]);
    }
    assert_eq!(sent(&format!("{start}{arguments}}}\n")), &arguments[..arguments.len() - 1]);
    assert_eq!(sent(&format!("{start}{arguments}}}\n</tool_call>")), arguments);
}

#[test]
fn xml_arguments_stream_as_json() {
    for (words, expected) in [
        ("[ (", ""),
        ("[ ( text=", r#"{"text": "#),
        ("[ ( text= \"a\" b ", r#"{"text": "\"a\"\nb"#),
        ("[ ( text= a ; count= 12", r#"{"text": "a", "count": "#),
        ("[ ( count= 12 ; list= [1,", r#"{"count": 12, "list": [1,"#),
        ("[ ( maybe= null", r#"{"maybe": "#),
        ("[ ( maybe= nullable", r#"{"maybe": "nullable"#),
        // A tag in a value leaves its end in doubt.
        ("[ ( text= a ) b", r#"{"text": "a"#),
        // So may a call be that has no opening tag.
        ("( text= a", ""),
    ] {
        assert_eq!(sent(&xml(words)), expected, "{words}");
    }
}

#[test]
fn a_call_that_is_cut_off_is_content() {
    for (whole, begins_with) in [(HERMES, "\"arguments\": {"), (XML, "<parameter=count>")] {
        for end in 0..whole.len() {
            let text = format!("a\n{}", &whole[..end]);
            let pieces = received(parser(PROMPT), &[&text], ReplyEnd::Length);
            if !text.contains(begins_with) {
                assert_eq!(pieces, [content(&text)]);
                continue;
            }
            let [first, Piece::ToolCall { .. }, rest] = &pieces[..] else { panic!("{text}") };
            assert_eq!([first, rest], [&content("a"), &content(&text[1..])]);
        }
    }
}

#[test]
fn a_call_that_breaks_stays_unfinished_and_is_also_content() {
    for (text, arguments) in [
        (HERMES.replace("}}", r#"}}, "text": "a"}}"#), r#"{"count": 1"#),
        (xml("[ ( text= a ; text= b ; ) ]"), r#"{"text": "a"#),
        (xml("[ ( list= [1]} ; ) ]"), r#"{"list": [1]"#),
    ] {
        let pieces = received(parser(PROMPT), &[&text], ReplyEnd::Eos);
        assert_eq!(pieces, [call(arguments), content(&text)]);
    }
}

#[test]
fn a_reply_with_a_single_call_ends_after_it() {
    for whole in [HERMES, XML] {
        let syntax = ReplySyntax { tools: tools(), is_single_call: true, ..Default::default() };
        let mut parser = ReplyParser::new(syntax);
        let text = format!("{whole}\n{whole}\nb");
        assert_eq!(received(parser.clone(), &[&text], ReplyEnd::Eos), [counted()]);
        parser.push(&whole[..whole.find("\n</").unwrap()]);
        assert!(!parser.is_stopped());
        parser.push(&text[whole.find("\n</").unwrap()..]);
        assert!(parser.is_stopped());
    }
}

#[test]
fn only_what_may_start_a_tag_is_held_back() {
    let content = |text: &str| [ReplyDelta::Content(text.into())];
    let mut parser = parser(PROMPT);
    assert_eq!(parser.push("<think>a </th"), [ReplyDelta::Reasoning("a".into())]);
    assert_eq!(parser.push("e"), [ReplyDelta::Reasoning(" </the".into())]);
    assert_eq!(parser.push("</think>b <"), content("b"));
    assert_eq!(parser.push("tool_call> c"), content(" <tool_call> c"));
    assert_eq!(parser.push(HERMES).len(), 2);
    assert_eq!(parser.push(r#"{"a": "#), content(r#"{"a":"#));
    assert_eq!(ReplyParser::new(ReplySyntax::default()).push("a <tool "), content("a <tool "));
}

#[test]
fn raw_control_characters_in_strings_are_escaped() {
    let (raw, escaped) = ("a\n\tb\r\u{1} \\\nc", r"a\n\tb\r\u0001 \\\nc");
    let arguments = |text| format!("{{\n\"list\": [\"{text}\"]}}");
    let start = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {}", arguments(raw));
    assert_eq!(sent(&start) + "}", arguments(escaped));
    assert_eq!(split(PROMPT, &format!("{start}}}\n</tool_call>")), [call(&arguments(escaped))]);
    let name_last = format!("<tool_call>{{\"arguments\": {}, \"name\": \"f\"}}", arguments(raw));
    assert_eq!(split(PROMPT, &name_last), [call(&arguments(escaped))]);
    let list = xml("[ ( list= @ ; ) ]").replace('@', &format!("[\"{raw}\"]"));
    assert_eq!(split(PROMPT, &list), [call(&format!(r#"{{"list": ["{escaped}"]}}"#))]);
}

#[test]
fn a_broken_call_is_not_the_single_one() {
    let syntax = ReplySyntax { tools: tools(), is_single_call: true, ..Default::default() };
    let broken = HERMES.replace("}}", r#"}}, "text": "a"}}"#);
    let pieces = joined(ReplyParser::new(syntax), &[&broken, HERMES, HERMES], ReplyEnd::Eos);
    assert_eq!(pieces, [content(&broken), counted()]);
}
