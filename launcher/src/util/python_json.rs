//! JSON as Python writes it, with `Infinity`, `-Infinity` and `NaN` among the numbers.
//!
//! A [`Value`] cannot hold these, so each becomes `{"__float__": WORD}`, as transformers 5 saves
//! it. Whoever needs a number there refuses it by its key, where a null would pass for the default.

use serde::de::DeserializeOwned;
use serde_json::Value;

pub const INFINITY: &str = "Infinity";
pub const MINUS_INFINITY: &str = "-Infinity";
const WORDS: [&str; 3] = [INFINITY, MINUS_INFINITY, "NaN"];
const TAG: &str = "__float__";

pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(&with_tags(text))
}

/// Python's word for the value, if it is a number that is not finite.
pub fn non_finite(value: &Value) -> Option<&str> {
    value.as_object().filter(|object| object.len() == 1)?.get(TAG)?.as_str()
}

/// The value as its file spells it.
pub fn spelling(value: &Value) -> String {
    non_finite(value).map_or_else(|| value.to_string(), String::from)
}

fn with_tags(text: &str) -> String {
    let (bytes, mut tagged) = (text.as_bytes(), String::with_capacity(text.len()));
    let (mut at, mut copied, mut in_string) = (0, 0, false);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            b'I' | b'-' | b'N' if !in_string => {
                if let Some(word) = WORDS.into_iter().find(|word| text[at..].starts_with(word)) {
                    tagged += &text[copied..at];
                    tagged += &format!(r#"{{"{TAG}":"{word}"}}"#);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    tagged + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_are_numbers_only_outside_strings() {
        let text = r#"["é\\", Infinity,-Infinity, NaN, -1, "a \" NaN", {"__float__": "NaN"}]"#;
        let values: Vec<Value> = parse(text).unwrap();
        let words: Vec<_> = values.iter().map(|value| non_finite(value).unwrap_or("")).collect();
        assert_eq!(words, ["", "Infinity", "-Infinity", "NaN", "", "", "NaN"]);
        assert!(values[4] == -1 && values[5] == "a \" NaN");
    }

    #[test]
    fn what_python_refuses_stays_broken() {
        for text in ["[-NaN]", "[Infinityy]", "[1NaN]", "{NaN: 1}", "[infinity]", "[\"\\", "[Inf"] {
            assert!(parse::<Value>(text).is_err(), "{text}");
        }
    }
}
