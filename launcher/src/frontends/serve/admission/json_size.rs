//! Refuses a body by its number of values, before any is built. As a tree, a body of small values
//! takes forty times its size.

use axum::http::StatusCode;

use crate::util::surrogates;
use crate::web::http::ApiError;

/// Room for a prompt of a million token ids.
const MAX_VALUES: usize = 1 << 20;
/// A message has three or more, and a tool's schema some dozens.
const MAX_KEYS_AND_CONTAINERS: usize = 1 << 18;

#[derive(Default)]
struct Count {
    values: usize,
    keys_and_containers: usize,
}

/// Accepts any dialect of JSON, and leaves syntax errors to the parser.
pub fn check(body: &str) -> Result<(), ApiError> {
    let mut count = Count::default();
    count.add(body, true);
    let excess = if count.values > MAX_VALUES {
        format!("{MAX_VALUES} values")
    } else if count.keys_and_containers > MAX_KEYS_AND_CONTAINERS {
        format!("{MAX_KEYS_AND_CONTAINERS} keys, objects and lists")
    } else {
        return Ok(());
    };
    let why = format!("the body holds over {excess}; send fewer messages or tools");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid_body", why))
}

impl Count {
    fn add(&mut self, json: &str, is_body: bool) {
        let (mut rest, mut last_string) = (json, "");
        while let Some(at) = rest.find(['"', ',', ':', '[', '{']) {
            let mut length = 1;
            match rest.as_bytes()[at] {
                b'"' => {
                    length = string_length(&rest[at..]);
                    let string = &rest[at..at + length];
                    // A tool call's arguments are JSON in a string, and become a tree too.
                    if is_body && last_string == r#""arguments""# {
                        self.add(
                            &serde_json::from_str::<String>(&surrogates::replace_lone(string))
                                .unwrap_or_default(),
                            false,
                        );
                    }
                    last_string = string;
                }
                b',' => self.values += 1,
                _ => self.keys_and_containers += 1,
            }
            rest = &rest[at + length..];
        }
    }
}

/// The length of the string that `json` starts with, quotes included.
fn string_length(json: &str) -> usize {
    let mut is_escaped = true;
    let closes = |byte: u8| {
        let closes = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        closes
    };
    json.bytes().position(closes).map_or(json.len(), |end| end + 1)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_count_wherever_they_become_a_tree_and_text_never_does() {
        let numbers = |count| json!(vec![0; count]);
        let messages = |count| json!(vec![json!({"role": "user", "content": "a"}); count]);
        for (body, is_refused) in [
            (json!({"prompt": numbers(MAX_VALUES)}), false),
            (json!({"prompt": numbers(MAX_VALUES + 2)}), true),
            (json!({"messages": messages(80_000)}), false),
            (json!({"messages": messages(90_000)}), true),
            (json!({"content": format!("é\\\"\\{}", messages(90_000))}), false),
            (json!({"a": "\\", "arguments": messages(90_000).to_string()}), true),
        ] {
            assert_eq!(check(&body.to_string()).is_err(), is_refused);
        }
        assert!(check(&format!(r#"{{"seed": NaN, "messages": {}"#, messages(90_000))).is_err());
    }
}
