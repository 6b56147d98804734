//! JavaScript and Python can cut a string inside an emoji, and then write half of it in JSON.

use std::borrow::Cow;

/// Replaces each `\uXXXX` escape that is half of no pair with that of U+FFFD.
pub fn replace_lone(json: &str) -> Cow<'_, str> {
    let unit_at = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let (mut repaired, mut at) = (Cow::Borrowed(json), 0);
    while let Some(found) = json.as_bytes().iter().skip(at).position(|&byte| byte == b'\\') {
        at += found;
        at += match (unit_at(at), unit_at(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                repaired.to_mut().replace_range(at..at + 6, "\\ufffd");
                6
            }
            _ => 2,
        };
    }
    repaired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_halves_are_replaced() {
        for (json, text) in [
            (r#""é\ud83d""#, "é\u{fffd}"),
            (r#""\uDE00\ud83d\ud83d\ude00\u0041""#, "\u{fffd}\u{fffd}😀A"),
            (r#""\\ud83d\\\ud83d\n""#, "\\ud83d\\\u{fffd}\n"),
        ] {
            assert_eq!(serde_json::from_str::<String>(&replace_lone(json)).unwrap(), text);
        }
        assert_eq!(replace_lone(r"\é\ud8é\"), r"\é\ud8é\");
    }
}
