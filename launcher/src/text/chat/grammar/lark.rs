//! Writes fixed text as Lark, with a token's id wherever a marker is a special token.

use crynux_protocol::job::Token;
use serde_json::Value;

use crate::text::prompt::Tokenizer;
use crate::text::reply::ReplySyntax;

/// Any text, for use inside a regex.
pub(super) const ANY: &str = "(?s:.*)";

/// The terminal that `text_until` needs.
pub(super) const FREE_TEXT: &str = "FREE_TEXT: /(?s:.+)/";

/// An expression, and the rules that only it refers to.
#[derive(Default)]
pub(super) struct Rule {
    pub expression: String,
    pub definitions: Vec<String>,
}

impl From<String> for Rule {
    fn from(expression: String) -> Self {
        Self { expression, definitions: Vec::new() }
    }
}

pub(super) struct Lark {
    special: Vec<(&'static str, Token)>,
}

impl Lark {
    pub fn new(syntax: &ReplySyntax, tokenizer: &Tokenizer) -> Self {
        let special = |marker| Some((marker, tokenizer.special_token(marker)?));
        Self { special: syntax.markers().filter_map(special).collect() }
    }

    pub fn is_special(&self, marker: &str) -> bool {
        self.special.iter().any(|it| it.0 == marker)
    }

    /// A rule for any text, up to and with the first `end`. The parser sees only text, so a special
    /// token is one more way to write that.
    pub fn text_until(&self, name: &str, end: &str) -> String {
        let special = self.or_special("FREE_TEXT?", end);
        format!("spelt_{name}[lazy]: /{ANY}/ {}\n{name}: spelt_{name} {special}", quoted(end))
    }

    /// One more choice for a rule, if the marker is a special token.
    pub fn or_special(&self, before: &str, marker: &str) -> String {
        match self.is_special(marker) {
            true => format!("| {before} {}", self.literal(marker)),
            false => String::new(),
        }
    }

    /// A sequence that matches `text`, and is empty if that is.
    pub fn literal(&self, text: &str) -> String {
        let found =
            |&(marker, token): &(&str, Token)| Some((text.find(marker)?, marker.len(), token));
        match self.special.iter().filter_map(found).min() {
            None if text.is_empty() => String::new(),
            None => quoted(text),
            Some((at, length, token)) => {
                let [before, after] =
                    [&text[..at], &text[at + length..]].map(|it| self.literal(it));
                format!("{before} <[{token}]> {after}")
            }
        }
    }
}

/// Matches `text` only where it is spelt in ordinary tokens.
pub(super) fn quoted(text: &str) -> String {
    // Lark's strings are JSON's, but with this character escaped.
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
