//! Schemas and grammars against tokenizers in which a byte's token is its value.

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::*;
use crate::text::prompt::Tokenizer;
use crate::text::prompt::fixtures::{self, BOS, EOS, SPACED_A, bytes};

fn byte_level() -> GrammarVocabulary {
    GrammarVocabulary::new(&fixtures::byte_level(json!({})), 300, &[EOS]).unwrap()
}

fn for_tokenizer(tokenizer: &Tokenizer, lark: &str) -> Result<Grammar, GrammarError> {
    let eos_tokens = Vec::from_iter(tokenizer.eos_token());
    Grammar::compile(&GrammarVocabulary::new(tokenizer, tokenizer.id_limit(), &eos_tokens)?, lark)
}

fn of_schema(vocabulary: &GrammarVocabulary, schema: &Value) -> Result<Grammar, GrammarError> {
    Grammar::compile(vocabulary, &format!("start: {}", json_rule(schema)?))
}

#[track_caller]
fn check(schema: Value, valid: &[&str], invalid: &[&str]) {
    let grammar = of_schema(&byte_level(), &schema).unwrap();
    valid.iter().for_each(|text| assert!(grammar.accepts(&bytes(text)), "refused {text}"));
    invalid.iter().for_each(|text| assert!(!grammar.accepts(&bytes(text)), "accepted {text}"));
}

#[track_caller]
fn refusal(schema: Value) -> String {
    of_schema(&byte_level(), &schema).unwrap_err().to_string()
}

fn object(properties: Value) -> Value {
    let required = Vec::from_iter(properties.as_object().unwrap().keys().cloned());
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

#[test]
fn whitespace_is_bounded_whatever_the_schema_asks() {
    let mut schema = object(json!({"a": {"type": "array", "items": {"type": "integer"}}}));
    schema["x-guidance"] = json!({"whitespace_pattern": "\\s+", "lenient": true});
    let deep = format!("{{\n{}\"a\":[]}}", " ".repeat(41));
    check(
        schema,
        &[r#"{"a":[1,2]}"#, r#"{"a": [1, 2]}"#, "{\n  \"a\": [\n    1\n  ]\n}"],
        &[r#"{"a":  []}"#, "{\n\n\"a\":[]}", &deep, r#"{"a":[1.5]}"#, r#"{"a":[]"#, "{}"],
    );
}

#[test]
fn pydantics_recursive_union_needs_its_tag() {
    let node = json!({
        "oneOf": [{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Pair%20of"}],
        "discriminator": {"propertyName": "kind"},
    });
    let tag = |name| json!({"const": name, "default": name, "title": "Kind", "type": "string"});
    let schema = json!({
        "$schema": "https://example.invalid/schema",
        "$defs": {
            "Leaf": {"properties": {"kind": tag("leaf")}, "type": "object"},
            "Pair of": {"properties": {"kind": tag("pair"), "left": node}, "type": "object"},
        },
        "properties": {"root": node},
        "required": ["root"],
        "type": "object",
    });
    check(
        schema,
        &[r#"{"root":{"kind":"pair","left":{"kind":"leaf"}}}"#],
        &[r#"{"root":{}}"#, r#"{"root":{"kind":"pair","left":{"kind":"tree"}}}"#],
    );
}

#[test]
fn what_libraries_write_is_enforced() {
    let email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let string = |key: &str, value: &str| json!({"type": "string", key: value});
    let map = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    let tuple = json!({"type": "array", "items": [{"const": 1}], "additionalItems": false});
    let long = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    let range = |min: f64, max: f64| json!({"type": "number", "minimum": min, "maximum": max});
    let tagged =
        [object(json!({"a": true})), object(json!({"b": true})), json!({"enum": [1, "c"]})];
    for (schema, valid, invalid) in [
        (
            json!({"type": "string", "format": "email", "pattern": email}),
            r#""a.b@c.de""#,
            r#""a..b@c.de""#,
        ),
        (string("pattern", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), r#""-1.50""#, r#""-.""#),
        (string("format", "date"), r#""2024-12-31""#, r#""2024-13-01""#),
        (string("format", "file-path"), r#""any""#, "1"),
        (map(json!({"type": "string"})), r#"{"k":null}"#, r#"{"k":1}"#),
        (map(json!({"enum": ["x", "y"]})), r#"{"y":null}"#, r#"{"k":null}"#),
        (map(string("pattern", "^x+$")), r#"{"xx":null}"#, r#"{"xy":null}"#),
        (json!({"anyOf": [{"not": {}}, {"type": "boolean"}]}), "true", "null"),
        (json!({"oneOf": tagged}), r#"{"b":[]}"#, "2"),
        (json!({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}), "[[[]]]", "[[],[]]"),
        (json!({"properties": {"not": {"const": 1}}}), r#"{"not":1,"x":2}"#, r#"{"\u006eot":2}"#),
        (map(json!({"minLength": 1})), r#"{"k":null}"#, r#"{"":null}"#),
        (json!({"const": "a\0b"}), r#""a\u0000b""#, r#""ab""#),
        (json!({"type": "string", "minLength": 1.0}), r#""a""#, r#""""#),
        (range(f64::MIN, f64::MAX), "-12.5", "null"),
        (range(1e-9, 1e21), "0.000000001", "0.0000000009"),
        (range(5e-324, 1.0), "0.001", "0"),
        (range(-5e-324, 1.0), "0", "-0.001"),
        (range(1.2345678901234567e-30, 1e300), "1.5", "0"),
        (tuple, "[1]", "[1,1]"),
        (long, "-12", "9223372036854775808"),
        (json!(true), r#"{"a":[null]}"#, "{a}"),
    ] {
        check(schema, &[valid], &[invalid]);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    for (schema, keyword) in [
        (json!({"uniqueItems": true}), "uniqueItems"),
        (json!({"not": {"type": "null"}}), "not"),
        (json!({"dependentRequired": {"a": ["b"]}}), "dependentRequired"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"oneOf": [object(json!({"a": true})), {"type": "object"}]}), "oneOf"),
        (json!({"pattern": "(?=a)"}), "pattern"),
        (json!({"$ref": "other.json"}), "$ref"),
        (json!({"$id": "inner", "$ref": "#"}), "$ref"),
        (json!({"minProperties": 2}), "minProperties"),
        (json!({"propertyNames": {"format": "uuid"}}), "propertyNames"),
        (json!({"enum": [u64::MAX]}), "enum"),
        (json!({"type": "str"}), "type"),
        (json!({"minLength": 1.5}), "minLength"),
        (json!({"minimum": 1e21}), "minimum"),
        (json!({"maximum": "1"}), "maximum"),
        (json!({"required": true}), "required"),
    ] {
        let message = refusal(object(json!({"a/b": schema})));
        let expected = format!("the schema's `{keyword}` at #/properties/a~1b ");
        assert!(message.starts_with(&expected), "{message}");
    }
    let message = refusal(json!({"type": "string", "minLength": 3, "maxLength": 2}));
    assert!(message.contains("minLength (3)") && !message.contains("%json"), "{message}");
    assert!(refusal(json!({"$ref": "#"})).contains("cannot be enforced"));
}

#[test]
fn a_large_schema_is_refused_by_its_limit() {
    let wide = |count| {
        let properties = (0..count).map(|index| (format!("p{index}"), json!({"type": "null"})));
        json!({"type": "object", "properties": Value::from_iter(properties)})
    };
    let chain = |length: usize, link: fn(Value) -> Value| {
        let name = |index| json!({"$ref": format!("#/list/{index}"), "type": "object"});
        let links = (1..=length).map(|next| link(name(next))).chain([json!({})]);
        json!({"$ref": "#/list/0", "list": Value::from_iter(links)})
    };
    for (schema, limit) in [
        ((0..64).fold(json!({}), |inner, _| json!({"items": inner})), "64 levels of nested JSON"),
        (json!({"title": "a".repeat(1 << 20)}), "1048576 bytes"),
        (json!({"allOf": vec![json!({"patternProperties": {"a": true}}); 33]}), "32 patterns"),
        (wide(501), "500 properties"),
        (json!({"anyOf": vec![true; 10_000]}), "10000 subschemas"),
        (chain(200, |next| next), "128 levels"),
        (chain(40, |next| object(json!({"a": next, "b": next}))), "references expanded"),
        (json!({"allOf": [wide(500), {"anyOf": vec![true; 500]}]}), "references expanded"),
    ] {
        let message = refusal(schema);
        assert!(message.contains(limit), "{message}");
    }
    check(wide(500), &[r#"{"p0":null,"p499":null}"#], &[r#"{"p7":1}"#]);
}

#[test]
fn a_long_text_cannot_be_copied_without_limit() {
    let (long, named) = ("k".repeat(100_000), json!({"$ref": "#/$defs/k"}));
    let many = |schema: &Value| vec![schema.clone(); 400];
    let with = |definition: Value, mut schema: Value| {
        schema["$defs"] = json!({"k": definition});
        schema
    };
    let (copied, expanded) = ("bytes with references expanded", "subschemas with references");
    let tagged = json!({"oneOf": many(&named), "discriminator": {"propertyName": long}});
    let keyed = json!({"anyOf": many(&json!({"propertyNames": named}))});
    for (schema, limit) in [
        (with(json!({"enum": [long]}), keyed), copied),
        (with(json!({"type": "object"}), tagged), copied),
        (with(json!({"const": long}), json!({"anyOf": many(&named)})), expanded),
        (json!({"required": [long], "anyOf": many(&json!({}))}), expanded),
        (json!({"properties": {&long: true}, "anyOf": many(&json!({}))}), expanded),
    ] {
        let message = refusal(schema);
        assert!(message.contains(limit), "{message}");
    }
}

fn with_added_token() -> (Tokenizer, Token) {
    let added = json!({"262": {"content": "<say \"x\">", "special": false}});
    let tokenizer = fixtures::byte_level(json!({"added_tokens_decoder": added}));
    assert_eq!(tokenizer.decode(&[262]).unwrap(), "<say \"x\">");
    (tokenizer, 262)
}

#[test]
fn an_added_token_is_its_text_and_a_special_one_has_none() {
    let (tokenizer, added) = with_added_token();
    let grammar = |lark: &str| for_tokenizer(&tokenizer, lark).unwrap();
    let spelled = bytes("<say \"x\">");

    let by_text = grammar(r#"start: "<say \"x\">""#);
    assert!(by_text.accepts(&[added]) && by_text.accepts(&spelled));
    let by_id = grammar(&format!("start: <[{added}]> <[{BOS}]>"));
    assert!(by_id.accepts(&[added, BOS]) && !by_id.allows_prefix(&spelled[..1]));
    let after_text = grammar(&format!("start: /(?s:.*)/ <[{added}]> \"!\""));
    assert!(after_text.accepts(&[97, added, 33]) && !after_text.allows_prefix(&[added, 97]));
    assert!(!after_text.allows_prefix(&[BOS]));

    let string = grammar(&format!("start: {}", json_rule(&json!({"type": "string"})).unwrap()));
    let in_string = |token| string.allows_prefix(&[b'"'.into(), token]);
    assert_eq!(
        [SPACED_A, added, BOS, EOS, 0xff, 10].map(in_string),
        [true, false, false, false, false, false]
    );
}

#[test]
fn sentencepiece_tokens_are_their_decoded_bytes() {
    let grammar = for_tokenizer(&fixtures::sentencepiece(json!({})), r#"start: "é a""#);
    let grammar = grammar.unwrap();
    assert!(grammar.accepts(&[0xc3, 0xa9, SPACED_A]) && grammar.accepts(&bytes("é a")));
    let refused = for_tokenizer(&fixtures::word_level(), r#"start: "it""#);
    assert!(matches!(refused, Err(GrammarError::Model(_))));
}

#[test]
fn every_eos_token_ends_only_a_complete_answer() {
    let (text_eos, of_job) = (Token::from(b'b'), 299);
    let tokenizer = fixtures::byte_level(json!({}));
    let vocabulary = GrammarVocabulary::new(&tokenizer, 300, &[EOS, text_eos, 5000]).unwrap();
    let grammar = Grammar::compile(&vocabulary, "start: /[ab]/").unwrap();
    let mut row = grammar.matcher(&[EOS, text_eos, of_job]).fork();
    for (expected, next) in [(vec![97], 97), (vec![text_eos, EOS, of_job], EOS)] {
        let words = row.allowed().unwrap();
        let allowed = (0..320).filter(|token| words[token / 32] >> (token % 32) & 1 == 1);
        assert_eq!(Vec::from_iter(allowed.map(|token| token as Token)), expected);
        row.advance(next).unwrap();
    }
}

#[test]
fn a_dead_end_is_an_error_that_quotes_no_text() {
    let vocabulary = GrammarVocabulary::new(&fixtures::byte_level(json!({})), 100, &[0]).unwrap();
    let mut row = Grammar::compile(&vocabulary, r#"start: "az""#).unwrap().matcher(&[0]).fork();
    row.advance(97).unwrap();
    assert_eq!(row.allowed().unwrap_err(), "no token of the vocabulary can continue the answer");
}
