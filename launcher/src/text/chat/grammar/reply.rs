//! The rules of a whole reply: its reasoning, and then text, JSON or calls.
//!
//! llguidance's lexer takes the longest match and never goes back, so no two choices may begin with
//! the same text unless they are single lexemes up to where they part.

use super::lark::{ANY, FREE_TEXT, Lark, Rule, quoted};
use super::{bare_keys, channels, xml};
use crate::text::reply::format::{CallBody, CallFormat, ThinkTags};
use crate::text::reply::{ReplyStart, ReplySyntax};

#[derive(Clone, Copy)]
pub(super) struct ReplyShape<'a> {
    pub may_think: bool,
    pub allows_text: bool,
    pub is_single_call: bool,
    /// The rule of an answer in JSON.
    pub json: Option<&'a str>,
}

impl ReplyShape<'_> {
    /// `calls` has the rule of each tool's call.
    pub fn write(&self, calls: &[&Rule], syntax: &ReplySyntax, lark: &Lark) -> String {
        let mut rules = match syntax.calls.body {
            CallBody::Message => channels::rules(self, !calls.is_empty(), syntax.start, lark),
            _ => self.rules(!calls.is_empty(), syntax, lark),
        };
        rules.push(FREE_TEXT.into());
        if !calls.is_empty() {
            let expressions = Vec::from_iter(calls.iter().map(|call| call.expression.as_str()));
            rules.push(format!("call: {}", expressions.join(" | ")));
            rules.extend(calls.iter().flat_map(|call| call.definitions.clone()));
        }
        rules.join("\n")
    }

    fn rules(&self, has_calls: bool, syntax: &ReplySyntax, lark: &Lark) -> Vec<String> {
        // It is bounded, since a model that is denied its next word may write spaces for ever.
        let mut rules = vec![r"SPACE: /[ \n]{1,4}/".to_owned()];
        let mut answers = Vec::from_iter(self.json.map(String::from));
        if has_calls {
            rules.extend(self.call_rules(syntax.calls, lark));
            let opener = lark.literal(syntax.calls.openers[0]);
            answers.push(format!("SPACE? {opener} calls"));
            answers.extend(syntax.calls.is_bare().then(|| "SPACE? calls".into()));
        }
        if self.allows_text {
            rules.extend(text_rules(syntax, lark));
            answers.push("TEXT? | text_and_opener calls".into());
        }
        rules.push(format!("answer: {}", answers.join(" | ")));

        let thought = match syntax.start {
            ReplyStart::Reasoning | ReplyStart::MidReasoning => Some("thought SPACE?"),
            _ => self.may_think.then_some("(open_thought thought SPACE?)?"),
        };
        rules.extend(thought.into_iter().flat_map(|_| thought_rules(syntax, lark)));
        rules.push(format!("start: {} answer", thought.unwrap_or_default()));
        rules
    }

    /// `calls` is all that follows the first opener.
    fn call_rules(&self, format: &CallFormat, lark: &Lark) -> Vec<String> {
        let CallFormat { list, between_calls, call, .. } = format;
        let start = [list.open, call.open].concat();
        let start = start.strip_prefix(format.openers[0]).unwrap_or_default();
        // A SentencePiece model writes a space before its list.
        let space = if start == "[" { "SPACE?" } else { "" };
        let more = match self.is_single_call {
            true => String::new(),
            false => format!(
                "({} call)*",
                lark.literal(&[call.close, between_calls, call.open].concat())
            ),
        };
        let end = [call.close, list.close].concat();
        // A line break after a call must not force another.
        let end = match end.is_empty() {
            true => String::new(),
            false => format!("({} | {})", lark.literal(&end), lark.literal(&format!("{end}\n"))),
        };
        let mut rules = vec![format!("calls: {space} {} call {more} {end}", lark.literal(start))];
        rules.extend(format.body.parameter_tags().map(|tags| xml::shared_rules(tags, lark)));
        if let CallBody::BareKeys { quote, .. } = format.body {
            rules.push(bare_keys::shared_rules(quote, lark));
        }
        rules
    }
}

/// Free text, which does not start with what the parser would take for something else.
fn text_rules(syntax: &ReplySyntax, lark: &Lark) -> Vec<String> {
    let mut starts = vec![quoted(syntax.think.open), quoted(syntax.think.close)];
    starts.extend(syntax.calls.is_bare().then(|| quoted("{")));
    let opener = syntax.calls.openers[0];
    vec![
        format!(r"RESERVED: /\s*/ ({}) /{ANY}/", starts.join(" | ")),
        "TEXT: /(?s:.+)/ & ~RESERVED".into(),
        format!("TEXT_AND_OPENER: (/{ANY}/ {}) & ~RESERVED", quoted(opener)),
        "spelt_opener[lazy]: TEXT_AND_OPENER".into(),
        format!("text_and_opener: spelt_opener {}", lark.or_special("TEXT?", opener)),
    ]
}

fn thought_rules(syntax: &ReplySyntax, lark: &Lark) -> Vec<String> {
    let ThinkTags { open, close, .. } = syntax.think;
    // A thought may mention a call, whose markers no regex matches if they are special tokens.
    let special = syntax.calls.markers().filter(|marker| lark.is_special(marker));
    let mentions = match &Vec::from_iter(special.map(|marker| lark.literal(marker)))[..] {
        [] => String::new(),
        markers => format!("(FREE_TEXT? ({}))*", markers.join(" | ")),
    };
    vec![
        format!("SPELT_OPEN: SPACE? {}", quoted(open)),
        format!("open_thought: SPELT_OPEN {}", lark.or_special("SPACE?", open)),
        lark.text_until("closed_thought", close),
        format!("thought: {mentions} closed_thought"),
    ]
}
