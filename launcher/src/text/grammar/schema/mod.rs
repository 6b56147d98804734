//! From a JSON Schema to a Lark expression. Every keyword is enforced, is an annotation, or is
//! refused by name.

mod keywords;
mod normalize;
mod numbers;
mod one_of;
mod size;
mod strings;

use serde_json::{Value, json};

use super::GrammarError;

const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 64;
/// Between two tokens of JSON: enough for an indented answer, and too little to loop in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,40}";
/// With `\u`, an extra key could spell the name of a listed property, and give it any value.
const ESCAPES: &str = r#"nrbtf\""#;

/// The `%json {...}` expression for the values that fit `schema`, on one line. It allows no
/// whitespace before the value.
pub fn json_rule(schema: &Value) -> Result<String, GrammarError> {
    if is_deeper_than(schema, MAX_DEPTH) {
        return Err(GrammarError::TooLarge { limit: MAX_DEPTH, unit: "levels of nested JSON" });
    }
    if schema.to_string().len() > MAX_BYTES {
        return Err(GrammarError::TooLarge { limit: MAX_BYTES, unit: "bytes" });
    }
    let mut schema = normalize::normalize(schema)?;
    // A control character has no other spelling, and llguidance would drop it from a constant.
    let text = schema.to_string();
    let may_name_controls = [r"\u", r"\x", "\x7f"].iter().any(|sign| text.contains(sign));
    schema["x-guidance"] = json!({
        "whitespace_pattern": WHITESPACE,
        "json_allowed_escapes": format!("{ESCAPES}{}", if may_name_controls { "u" } else { "" }),
        // The options of each `oneOf` have been shown to exclude each other.
        "coerce_one_of": true,
    });
    Ok(format!("%json {schema}"))
}

fn is_deeper_than(value: &Value, levels: usize) -> bool {
    let is_deeper = |inner| is_deeper_than(inner, levels - 1);
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(is_deeper),
        Value::Object(entries) => levels == 0 || entries.values().any(is_deeper),
        _ => false,
    }
}
