//! JSON as Python writes it, with `Infinity`, `-Infinity` and `NaN` among the numbers.
//!
//! A [`Value`] cannot hold these, so each becomes `{"__float__": WORD}`, as transformers 5 saves
//! it. Code that needs a number there then names the key in its error. A null would instead be
//! taken for the default.

use jiter::JsonValue;
use serde::de::{DeserializeOwned, Error};
use serde_json::{Value, json};

pub const INFINITY: &str = "Infinity";
pub const MINUS_INFINITY: &str = "-Infinity";
const TAG: &str = "__float__";

pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let (bytes, allow_inf_nan) = (text.as_bytes(), true);
    let parsed = JsonValue::parse(bytes, allow_inf_nan)
        .map_err(|error| serde_json::Error::custom(error.description(bytes)))?;
    serde_json::from_value(to_value(&parsed)?)
}

/// Python's word for the value, if it is a number that is not finite.
pub fn non_finite(value: &Value) -> Option<&str> {
    value.as_object().filter(|object| object.len() == 1)?.get(TAG)?.as_str()
}

/// The value as its file spells it.
pub fn to_python_string(value: &Value) -> String {
    non_finite(value).map_or_else(|| value.to_string(), String::from)
}

fn to_value(parsed: &JsonValue) -> serde_json::Result<Value> {
    Ok(match parsed {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => json!(flag),
        JsonValue::Int(number) => json!(number),
        JsonValue::BigInt(number) => number.to_string().parse()?,
        JsonValue::Float(f64::INFINITY) => json!({TAG: INFINITY}),
        JsonValue::Float(f64::NEG_INFINITY) => json!({TAG: MINUS_INFINITY}),
        JsonValue::Float(number) if number.is_nan() => json!({TAG: "NaN"}),
        JsonValue::Float(number) => json!(number),
        JsonValue::Str(text) => json!(text),
        JsonValue::Array(items) => items.iter().map(to_value).collect::<Result<_, _>>()?,
        JsonValue::Object(entries) => entries
            .iter()
            .map(|(key, value)| Ok((key.as_ref(), to_value(value)?)))
            .collect::<serde_json::Result<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infinity_and_nan_are_numbers_only_outside_strings() {
        let text = r#"["é\\", Infinity,-Infinity, NaN, -1, "a \" NaN", {"__float__": "NaN"}]"#;
        let values: Vec<Value> = parse(text).unwrap();
        let words: Vec<_> = values.iter().map(|value| non_finite(value).unwrap_or("")).collect();
        assert_eq!(words, ["", "Infinity", "-Infinity", "NaN", "", "", "NaN"]);
        assert!(values[4] == -1 && values[5] == "a \" NaN");
    }

    #[test]
    fn standard_json_is_read_as_serde_json_reads_it() {
        let text = r#"{"z": [18446744073709551615, 1000000000000000019884624838656, 1e-06, 1.0],
            "a": {"b": null, "b": true}, "\u00e9": -9223372036854775808}"#;
        let expected: Value = serde_json::from_str(text).unwrap();
        assert_eq!(parse::<Value>(text).unwrap().to_string(), expected.to_string());
    }

    #[test]
    fn what_python_refuses_is_an_error() {
        for text in ["[-NaN]", "[Infinityy]", "[1NaN]", "{NaN: 1}", "[infinity]", "[\"\\", "[Inf"] {
            assert!(parse::<Value>(text).is_err(), "{text}");
        }
    }
}
