//! Drops the whitespace that only separates a reply's parts.

use std::mem::{replace, take};

/// Trims one stream of text: the reasoning or the content.
#[derive(Clone, Debug, Default)]
pub(super) struct WhitespaceTrimmer {
    /// Whitespace, held until it is known whether a tag follows.
    gap: String,
    has_text: bool,
    follows_tag: bool,
}

impl WhitespaceTrimmer {
    /// Returns the text that is certain.
    pub fn push(&mut self, text: &str) -> String {
        let (words, gap) = text.split_at(text.trim_end().len());
        if words.is_empty() {
            self.gap.push_str(gap);
            return String::new();
        }
        let text = replace(&mut self.gap, gap.into()) + words;
        // Text on both sides of a call must not run together.
        let is_leading = take(&mut self.follows_tag) && !self.has_text;
        self.has_text = true;
        if is_leading { text.trim_start().into() } else { text }
    }

    pub fn on_tag(&mut self) {
        self.gap.clear();
        self.follows_tag = true;
    }

    pub fn finish(&mut self) -> String {
        if self.follows_tag { String::new() } else { take(&mut self.gap) }
    }
}
