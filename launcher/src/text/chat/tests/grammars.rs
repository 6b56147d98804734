//! What the grammar of a reply allows, and what it refuses.

use super::*;
use crate::text::reply::format::*;

pub fn forced(tools: &[Tool]) -> Conversation {
    Conversation { tools: tools.into(), tool_choice: ToolChoice::Required, ..Default::default() }
}

fn counter() -> Tool {
    let properties = json!({"n": {"type": "integer"}});
    strict(
        "count",
        json!({"properties": properties, "required": ["n"], "additionalProperties": false}),
    )
}

fn each_model() -> impl Iterator<Item = Model> {
    CALL_FORMATS.into_iter().flat_map(|calls| [false, true].map(|it| Model::writing(calls, it)))
}

fn written(model: &Model, calls: &[(&str, Value)]) -> String {
    let calls: Vec<_> = calls.iter().map(|(name, it)| call("", name, it.clone())).collect();
    tool_text::calls(model.format.calls, &calls)
}

#[test]
fn only_formats_strict_tools_and_forced_calls_need_a_grammar() {
    let free = Conversation {
        tools: vec![tool("f", json!({}))],
        is_single_call: true,
        ..Default::default()
    };
    assert!(!free.needs_grammar());
    assert!(Conversation { tools: vec![counter()], ..free.clone() }.needs_grammar());
    assert!(Conversation { response_format: ResponseFormat::Json, ..free.clone() }.needs_grammar());
    assert!(Conversation { tool_choice: ToolChoice::Required, ..free }.needs_grammar());
}

#[test]
fn a_response_format_leaves_only_the_thinking_free() {
    let response_format =
        ResponseFormat::Schema(json!({"type": "array", "items": {"type": "string"}}));
    let conversation = Conversation { response_format, ..Conversation::default() };
    for is_special in [false, true] {
        let model = Model::writing(&HERMES, is_special);
        for (start, may_think, text, is_allowed) in [
            (ReplyStart::Fresh, false, r#"["a"]"#, true),
            (ReplyStart::Fresh, false, "[1]", false),
            (ReplyStart::Fresh, false, "<think>a</think>[]", false),
            (ReplyStart::Fresh, true, "[]", true),
            (ReplyStart::Fresh, true, "<think>\n[1] <tool_call>\n</think>\n\n[]", true),
            (ReplyStart::Fresh, true, "<think>a", false),
            (ReplyStart::Reasoning, true, "a\n</think>\n\n[]", true),
            (ReplyStart::Reasoning, true, "[]", false),
            (ReplyStart::Reasoning, true, "a</think>b</think>[]", false),
        ] {
            let (grammar, _) = model.constrain(&conversation, start, may_think).unwrap();
            assert_eq!(grammar.accepts(&model.tokens(text)), is_allowed, "{text}");
        }
    }
}

#[test]
fn each_choice_allows_its_own_replies_in_every_format() {
    let tools = vec![counter(), tool("count_all", json!({}))];
    let auto = Conversation { tools, ..Conversation::default() };
    let with = |tool_choice| Conversation { tool_choice, ..auto.clone() };
    let conversations = [
        auto.clone(),
        with(ToolChoice::Required),
        with(ToolChoice::Named("count".into())),
        Conversation { is_single_call: true, ..auto.clone() },
        Conversation { response_format: ResponseFormat::Json, ..auto.clone() },
    ];
    for model in each_model() {
        let (one, other) = (("count", json!({"n": 1})), ("count_all", json!({"a": "b"})));
        let marked = match model.format.calls.is_bare() {
            true => model.format.calls.openers[0],
            false => "",
        };
        let call = written(&model, std::slice::from_ref(&one));
        // For each of the conversations, whether it allows the reply.
        let think = model.format.think.unwrap();
        let (words, json) = ("Words, with {braces}.", r#"{"name": "Bob"}"#);
        // In the harmony format text is a message, and a call ends the turn.
        let (end, two) = if think.answer.is_empty() {
            ("\n".into(), "yy--y")
        } else {
            (think.closing(), "-----")
        };
        let thought = if think.answer.is_empty() { &call } else { words };
        let replies = [
            (call.clone(), "yyyyy"),
            ([think.opening(), thought.into(), think.closing(), call.clone()].concat(), "yyyyy"),
            (written(&model, std::slice::from_ref(&other)), "yy-yy"),
            (written(&model, &[one, other]), two),
            (format!("{}Let me see.{end}{marked}{call}", think.answer), "y--y-"),
            ([think.answer, words].concat(), "y--y-"),
            ([think.answer, json].concat(), if marked.is_empty() { "y--yy" } else { "----y" }),
            (format!("{marked}{}", written(&model, &[("count", json!({"n": "a"}))])), "-----"),
            (format!("{marked}{}", written(&model, &[("other", json!({}))])), "-----"),
        ];
        for (index, conversation) in conversations.iter().enumerate() {
            let (grammar, _) = model.constrain(conversation, ReplyStart::Fresh, true).unwrap();
            for (text, allowed) in &replies {
                let is_allowed = allowed.as_bytes()[index] == b'y';
                assert_eq!(grammar.accepts(&model.tokens(text)), is_allowed, "{index}: {text}");
            }
        }
    }
}

#[test]
fn where_text_is_free_any_model_may_think() {
    let model = Model::new(PLAIN, &[]);
    let tokens = model
        .tokens(&format!("<think>a</think>{}", written(&model, &[("count", json!({"n": 1}))])));
    for (tool_choice, is_allowed) in [(ToolChoice::Auto, true), (ToolChoice::Required, false)] {
        let conversation = Conversation { tool_choice, ..forced(&[counter()]) };
        let (grammar, _) = model.constrain(&conversation, ReplyStart::Fresh, false).unwrap();
        assert_eq!(grammar.accepts(&tokens), is_allowed);
    }
}

#[test]
fn xml_strings_have_quotes_only_if_their_schema_has_rules() {
    let properties = json!({
        "text": {"type": "string"},
        "mode": {"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]+$"},
        "list": {"type": "array", "items": {"$ref": "#/$defs/mode"}},
        "size": {"type": "number"},
    });
    let schema = json!({"properties": properties, "$defs": {"mode": {"enum": ["1", "r"]}}});
    let model = Model::writing(&QWEN_XML, false);
    let (grammar, parser) =
        model.constrain(&forced(&[strict("f", schema)]), ReplyStart::Fresh, false).unwrap();
    let tags = "a </parameter>\n</function>\n</tool_call>\n<parameter=size>\n";
    for (key, text, value) in [
        ("text", "7", Some(json!("7"))),
        ("text", "", Some(json!(""))),
        ("text", tags, Some(json!(tags))),
        ("mode", "1", Some(json!("1"))),
        ("mode", "None", Some(json!(null))),
        ("mode", "w", None),
        ("code", "\"12\"", Some(json!("12"))),
        ("code", "12", None),
        ("list", r#"["r", "1"]"#, Some(json!(["r", "1"]))),
        ("list", r#"["w"]"#, None),
        ("size", "1.5", Some(json!(1.5))),
        ("other", "a", None),
    ] {
        let tokens = model.tokens(&written(&model, &[("f", json!({key: text}))]));
        assert_eq!(grammar.accepts(&tokens), value.is_some(), "{key}: {text}");
        if let Some(value) = value {
            let arguments = &model.read(&parser, &tokens).calls[0].1;
            assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({key: value}));
        }
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool() {
    let unsupported = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let impossible = json!({"type": "integer", "minimum": 2, "maximum": 1});
    let impossible = json!({"properties": {"a": impossible}, "required": ["a"]});
    for calls in [&HERMES, &QWEN_XML] {
        let model = Model::writing(calls, false);
        for (schema, cause) in [(&unsupported, "uniqueItems"), (&impossible, "Unsatisfiable")] {
            let constrain =
                |odd| model.constrain(&forced(&[counter(), odd]), ReplyStart::Fresh, false);
            let Err(ConversationError::Tools(why)) = constrain(strict("odd", schema.clone()))
            else {
                panic!("{schema}")
            };
            assert!(why.starts_with("tool `odd`: ") && why.contains(cause), "{why}");

            let (grammar, _) = constrain(tool("odd", schema.clone())).unwrap();
            let accepts = |name| {
                grammar.accepts(&model.tokens(&written(&model, &[(name, json!({"b": true}))])))
            };
            assert!(accepts("odd") && !accepts("count"));
        }
    }
}

#[test]
fn an_error_says_which_parameter_is_at_fault() {
    use ConversationError as Error;
    let model = Model::writing(&QWEN_XML, false);
    let error = |it: Conversation, start| model.constrain(&it, start, false).err().unwrap();
    let fresh = |it| error(it, ReplyStart::Fresh);
    let formatted = |schema| Conversation {
        response_format: ResponseFormat::Schema(schema),
        tools: vec![counter()],
        ..Conversation::default()
    };
    let named = Conversation { tool_choice: ToolChoice::Named("g".into()), ..forced(&[counter()]) };
    assert!(matches!(fresh(named), Error::ToolChoice(why) if why.contains("`g`")));
    assert!(matches!(fresh(forced(&[])), Error::ToolChoice(_)));
    for schema in
        [json!({"not": {"type": "null"}}), json!({"type": "integer", "minimum": 2, "maximum": 1})]
    {
        assert!(matches!(fresh(formatted(schema)), Error::ResponseFormat(_)));
    }
    assert!(matches!(error(formatted(json!({})), ReplyStart::MidAnswer), Error::ResponseFormat(_)));
    for odd in [
        strict("a>b", json!({})),
        strict("f", json!({"anyOf": [{}]})),
        strict("f", json!({"type": "string"})),
    ] {
        assert!(matches!(fresh(forced(&[odd])), Error::Tools(why) if why.starts_with("tool `")));
    }
    let many: Vec<_> = (0..1025).map(|index| tool(&format!("f{index}"), json!({}))).collect();
    assert!(matches!(fresh(forced(&many)), Error::Tools(why) if why.contains("1024")));
}

#[test]
fn a_tool_that_is_not_strict_follows_its_schema_only_in_a_forced_call() {
    let properties = json!({"path": {"type": "string"}, "$text": {"type": "string"}});
    let tools = [counter(), tool("save", json!({"properties": properties}))];
    let arguments = json!({"$text": "a", "path": "7"});
    for model in [&HERMES, &QWEN_XML].map(|calls| Model::writing(calls, false)) {
        let tokens = model.tokens(&written(&model, &[("save", arguments.clone())]));
        let (grammar, _) = model.constrain(&forced(&tools), ReplyStart::Fresh, false).unwrap();
        assert!(!grammar.accepts(&tokens));

        let auto = Conversation { tool_choice: ToolChoice::Auto, ..forced(&tools) };
        let (grammar, parser) = model.constrain(&auto, ReplyStart::Fresh, false).unwrap();
        assert!(grammar.accepts(&tokens));
        assert_eq!(model.read(&parser, &tokens).calls[0].1, tool_text::json(&arguments));
    }
}

#[test]
fn xml_allows_any_parameters_where_the_schema_asks_for_them() {
    let model = Model::writing(&QWEN_XML, false);
    let tokens = model.tokens(&written(&model, &[("f", json!({"a": 1}))]));
    for (schema, is_allowed) in [
        (json!({"properties": {}, "additionalProperties": true}), true),
        (json!({"properties": {}, "additionalProperties": false}), false),
        (json!({"properties": {}}), false),
    ] {
        let conversation = forced(&[strict("f", schema)]);
        let (grammar, _) = model.constrain(&conversation, ReplyStart::Fresh, false).unwrap();
        assert_eq!(grammar.accepts(&tokens), is_allowed);
    }
}

#[test]
fn xml_parameters_cannot_copy_a_long_choice_without_limit() {
    let properties = (0..100).map(|index| (format!("p{index}"), json!({"$ref": "#/$defs/k"})));
    let definitions = json!({"k": {"const": "k".repeat(100_000)}});
    let schema = json!({"properties": Value::from_iter(properties), "$defs": definitions});
    let model = Model::writing(&QWEN_XML, false);
    let outcome = model.constrain(&forced(&[strict("f", schema)]), ReplyStart::Fresh, false);
    assert!(outcome.is_err_and(|error| error.to_string().contains("for each parameter")));
}
