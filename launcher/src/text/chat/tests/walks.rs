//! Random walks under the grammars of every format. The parser must read back all that they allow.

use std::collections::VecDeque;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::text::reply::format::*;

const WALKS: usize = 5;
/// From here on a walk prefers whatever closes something.
const LONG_ENOUGH: usize = 250;
const TOO_LONG: usize = 1500;

fn tools() -> Vec<Tool> {
    let point = json!({"properties": {"x": {"type": "boolean"}}, "required": ["x"], "type": "object", "additionalProperties": false});
    let properties = json!({
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "mode": {"enum": ["1", "null", "a b"]},
        "maybe": {"type": ["string", "null"]},
        "code": {"type": "string", "maxLength": 2},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    });
    let schema = json!({
        "properties": properties,
        "required": ["count"],
        "additionalProperties": false,
        "$defs": {"point": point},
    });
    let unsupported = json!({"properties": {"list": {"type": "array", "uniqueItems": true}}});
    vec![
        strict("f", schema),
        strict("f2", json!({"additionalProperties": false})),
        tool("loose", unsupported),
    ]
}

fn is_valid(name: &str, arguments: &str) -> bool {
    // Free arguments may have a number that no float holds.
    let is_object = arguments.starts_with('{')
        && serde_json::from_str::<serde::de::IgnoredAny>(arguments).is_ok();
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "text" => value.is_string(),
        "count" => value.as_i64().is_some_and(|count| (3..=40).contains(&count)),
        "mode" => ["1", "null", "a b"].iter().any(|mode| value == mode),
        "maybe" => value.is_string() || value.is_null(),
        "code" => value.as_str().is_some_and(|code| code.chars().count() <= 2),
        "points" => value.as_array().is_some_and(|all| all.iter().all(|it| it["x"].is_boolean())),
        _ => false,
    };
    match name {
        "f" => arguments.get("count").is_some() && arguments.as_object().unwrap().iter().all(fits),
        "f2" => arguments == json!({}),
        _ => name == "loose" && is_object,
    }
}

/// Tokens up to EOS, mostly the markers and scraps that could mislead the parser.
fn walk(model: &Model, grammar: &Grammar, rng: &mut TestRng) -> Option<Vec<Token>> {
    let (calls, think) = (model.format.calls, model.format.think.unwrap());
    let markers = calls.markers().chain([think.open, think.close]);
    let scraps = "\n|\n| |\"|\\|{|}|[|]|,|:|1|null|é|```|<function=f>|</function>|<parameter=text>|\
        <parameter=list>\n|</parameter>";
    let whole = tool_text::calls(calls, &[call("", "f", json!({"count": "none"}))]);
    let closing = ["\n</parameter>", "\"", "}", "]", "</function>", think.close];
    let closing = Vec::from_iter(closing.into_iter().chain(calls.markers()));
    let texts: Vec<&str> = markers.chain(scraps.split('|')).collect();
    let texts = texts.into_iter().chain([whole.as_str()]).chain(closing.clone());
    let mut scraps: Vec<_> = texts.flat_map(|it| [fixtures::bytes(it), model.tokens(it)]).collect();
    scraps.push(vec![fixtures::EOS]);
    let closing = &scraps[scraps.len() - 2 * closing.len() - 1..];

    let mut matcher = grammar.matcher(&[fixtures::EOS]).fork();
    let (mut tokens, mut pending) = (Vec::new(), VecDeque::new());
    while tokens.len() < TOO_LONG {
        let mask = matcher.allowed().unwrap();
        let is_allowed = |token: &Token| mask[*token as usize / 32] >> (token % 32) & 1 == 1;
        if !pending.front().is_some_and(is_allowed) {
            let from = if tokens.len() < LONG_ENOUGH { &scraps[..] } else { closing };
            let mut choices: Vec<_> =
                from.iter().filter(|it| is_allowed(&it[0])).cloned().collect();
            if choices.is_empty() || rng.random_range(0..4) == 0 {
                choices =
                    (0..mask.len() as Token * 32).filter(is_allowed).map(|it| vec![it]).collect();
            }
            pending = choices.swap_remove(rng.random_range(0..choices.len())).into();
        }
        let token = pending.pop_front().unwrap();
        if token == fixtures::EOS {
            return Some(tokens);
        }
        matcher.advance(token).unwrap();
        tokens.push(token);
    }
    None
}

fn check(calls: &'static CallFormat) {
    let auto = Conversation { tools: tools(), ..Conversation::default() };
    let answer = json!({"type": "array", "items": {"type": "string"}});
    let keyed = json!({"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": false});
    let conversations = [
        auto.clone(),
        Conversation { tool_choice: ToolChoice::Required, ..auto.clone() },
        Conversation { tool_choice: ToolChoice::Named("f".into()), ..auto.clone() },
        Conversation {
            response_format: ResponseFormat::Schema(json!({"anyOf": [answer, keyed]})),
            ..auto
        },
    ];
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[1; 32]);
    let (mut finished, mut with_calls) = (0, 0);
    for model in [false, true].map(|is_special| Model::writing(calls, is_special)) {
        for (conversation, start) in conversations
            .iter()
            .flat_map(|it| [(it, ReplyStart::Fresh), (it, ReplyStart::Reasoning)])
        {
            let (grammar, parser) = model.constrain(conversation, start, true).unwrap();
            for tokens in (0..WALKS).filter_map(|_| walk(&model, &grammar, &mut rng)) {
                let reply = model.read(&parser, &tokens);
                let bytes = model.tokenizer.byte_decoder();
                let text: Vec<_> = tokens.iter().flat_map(|&token| bytes.bytes(token)).collect();
                let about = format!("{:?} gave {reply:?}", String::from_utf8(text).unwrap());
                assert!(reply.calls.iter().all(|(name, it)| is_valid(name, it)), "{about}");
                let is_right = match (&conversation.tool_choice, &conversation.response_format) {
                    (ToolChoice::Named(_), _) => reply.content.is_empty() && reply.calls.len() == 1,
                    (ToolChoice::Required, _) => {
                        reply.content.is_empty() && !reply.calls.is_empty()
                    }
                    // Every message of the harmony format has this marker, and its text may too.
                    (_, ResponseFormat::Text) if calls == &HARMONY => true,
                    (_, ResponseFormat::Text) => !reply.content.contains(calls.openers[0]),
                    _ if reply.calls.is_empty() => {
                        serde_json::from_str::<Value>(&reply.content).is_ok()
                    }
                    _ => reply.content.is_empty(),
                };
                assert!(is_right, "{about}");
                finished += 1;
                with_calls += usize::from(!reply.calls.is_empty());
            }
        }
    }
    assert!(finished > WALKS * 14 && with_calls > WALKS * 8, "{finished}, {with_calls}");
}

#[test]
fn the_parser_reads_back_whatever_a_grammar_allows() {
    CALL_FORMATS.into_iter().for_each(check);
}
