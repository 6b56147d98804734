//! The forms that a grammar allows for the calls of Gemma, GLM, Mistral and gpt-oss.

use super::grammars::forced;
use super::*;
use crate::text::reply::format::*;

#[test]
fn gemma_s_values_are_json_only_where_their_schema_has_other_rules() {
    let node = json!({"type": "object", "properties": {
        "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        "Mode": {"enum": ["r", "w"]},
    }});
    let properties = json!({
        "text": {"type": "string"},
        "a b": {"type": "string", "pattern": "^[0-9]+$"},
        "list": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
    });
    let schema = json!({"properties": properties, "required": ["list"], "$defs": {"node": node}});
    for model in [false, true].map(|is_special| Model::writing(&GEMMA_4, is_special)) {
        let conversation = forced(&[strict("f", schema.clone())]);
        let (grammar, parser) = model.constrain(&conversation, ReplyStart::Fresh, false).unwrap();
        for (text, value) in [
            ("list:[],text:'\"}\n'", Some(json!({"list": [], "text": "\"}\n"}))),
            (r#""a b":"12",list:[{}]"#, Some(json!({"a b": "12", "list": [{}]}))),
            (
                "list:[{Mode:'r',next:{next:null}}]",
                Some(json!({"list": [{"Mode": "r", "next": {"next": null}}]})),
            ),
            ("text:'a'", None),
            ("list:[],", None),
            ("list:[{},{},{}]", None),
            ("list:[{Mode:'x'}]", None),
            (r#""a b":'12',list:[]"#, None),
        ] {
            let arguments = text.replace('\'', GEMMA_4.separators[0]);
            let tokens = model.tokens(&GEMMA_4.call.around(&format!("call:f{{{arguments}}}")));
            assert_eq!(grammar.accepts(&tokens), value.is_some(), "{text}");
            if let Some(value) = value {
                assert_eq!(model.read(&parser, &tokens).calls[0].1, tool_text::json(&value));
            }
        }
    }
}

#[test]
fn a_forced_call_may_take_each_form_that_its_models_write() {
    let (open, close) =
        ("<tool_call>f<arg_key>text</arg_key><arg_value>", "</arg_value></tool_call>");
    let text = json!({"type": "string", "maxLength": 30});
    let conversation = forced(&[strict("f", json!({"properties": {"text": text}}))]);
    for (calls, before, after) in [
        (&MISTRAL_ARGS, r#"[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"text": "#, "}"),
        (&HARMONY, r#" to=functions.f<|channel|>commentary json<|message|>{"text": "#, "}"),
        (&HARMONY, r#"<|channel|>commentary to=functions.f<|message|>{"text": "#, "}"),
        (&GLM_4_7, open, close),
    ] {
        for model in [false, true].map(|is_special| Model::writing(calls, is_special)) {
            let (grammar, parser) =
                model.constrain(&conversation, ReplyStart::Fresh, false).unwrap();
            let value = r#""</arg_value><arg_key><|end|>""#;
            let tokens =
                [model.tokens(before), fixtures::bytes(value), model.tokens(after)].concat();
            assert!(grammar.accepts(&tokens), "{before}");
            let expected = [("f".into(), format!(r#"{{"text": {value}}}"#))];
            assert_eq!(model.read(&parser, &tokens).calls, expected);
        }
    }
}
