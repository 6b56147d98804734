//! How each family writes its tool calls and its reasoning. The parser, the grammar and our own
//! instructions all follow from these descriptions.

mod calls;
mod think;

pub use calls::*;
pub use think::*;

#[derive(Debug, PartialEq)]
pub struct CallFormat {
    /// Around all of a reply's calls.
    pub list: Delimiters,
    pub between_calls: &'static str,
    /// Around each call's body.
    pub call: Delimiters,
    pub body: CallBody,
    /// The markers that begin a call, or the list. A reply's calls start with the first.
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
    /// The markers inside a call's body.
    pub separators: &'static [&'static str],
    /// Around the list of tools, where the template does not show it.
    pub tools: Delimiters,
    /// Around a call's result, where the template cannot write one.
    pub result: Delimiters,
    /// Tokens that end the model's turn, whether or not its generation config lists them.
    pub turn_ends: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delimiters {
    pub open: &'static str,
    pub close: &'static str,
}

impl Delimiters {
    const NONE: Self = Self { open: "", close: "" };

    pub fn around(self, text: &str) -> String {
        [self.open, text, self.close].concat()
    }
}

#[derive(Debug, PartialEq)]
pub enum CallBody {
    /// `{"name": NAME, KEY: ARGUMENTS}`. The first key is the format's own, and models also use the
    /// others.
    Object { keys: &'static [&'static str] },
    /// `before`, the name, `after`, and the arguments as JSON. The marker `id` and an id may follow
    /// the name.
    Named { before: &'static str, id: Option<&'static str>, after: &'static str },
    /// `<function=NAME>`, and a `<parameter=KEY>` for each argument.
    Xml,
    /// The name, and then each argument's key and value in tags of their own.
    KeyValue(ParameterTags),
    /// `before`, the name, and an object like JSON's, but with bare keys, and with strings that
    /// escape nothing between two of `quote`.
    BareKeys { before: &'static str, quote: &'static str },
    /// A message of the harmony format, whose header names the tool and whose text is JSON. The
    /// reasoning and the answer are such messages too.
    Message,
}

/// How a format writes an argument whose string has no quotes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParameterTags {
    /// Around the key. The value follows.
    pub key: Delimiters,
    pub value_end: &'static str,
    /// After the call's name, and after each argument.
    pub gap: &'static str,
}

impl CallBody {
    pub fn parameter_tags(&self) -> Option<ParameterTags> {
        match self {
            Self::Xml => Some(XML_PARAMETERS),
            Self::KeyValue(tags) => Some(*tags),
            _ => None,
        }
    }
}

impl CallFormat {
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        [self.openers, self.closers, self.separators].into_iter().flatten().copied()
    }

    /// Whether a call needs no marker at the start of an answer.
    pub fn is_bare(&self) -> bool {
        self.list.open.is_empty() && self.call.open.is_empty()
    }

    /// What its family's models think in.
    #[cfg(test)]
    pub fn usual_think(&self) -> &'static ThinkTags {
        match self.body {
            CallBody::Named { id: Some(_), .. } => &MISTRAL_THINK,
            CallBody::BareKeys { .. } => &GEMMA_THINK,
            CallBody::Message => &HARMONY_THINK,
            _ => &THINK,
        }
    }

    /// Qwen's models write either of their two formats inside the same tags.
    pub(super) fn reads_xml(&self) -> bool {
        self == &HERMES || self == &QWEN_XML
    }

    /// Whether the format has this character between its markers and a call's body.
    pub(super) fn has_punctuation(&self, character: char) -> bool {
        let parts = [self.list.open, self.between_calls, self.list.close, self.call.close];
        "[],;`".contains(character) && parts.iter().any(|part| part.contains(character))
    }
}
