//! Drops the whitespace that only sets a reply's parts apart.

use std::mem::{replace, take};

/// Follows the reasoning or the content.
#[derive(Clone, Debug, Default)]
pub(super) struct Spacing {
    /// Whitespace, held until it is known whether a tag follows.
    gap: String,
    has_text: bool,
    follows_tag: bool,
}

impl Spacing {
    /// Returns the text that is certain.
    pub fn push(&mut self, text: &str) -> String {
        let (words, gap) = text.split_at(text.trim_end().len());
        if words.is_empty() {
            self.gap.push_str(gap);
            return String::new();
        }
        let text = replace(&mut self.gap, gap.into()) + words;
        // Text on both sides of a call must not run together.
        let leads = take(&mut self.follows_tag) && !self.has_text;
        self.has_text = true;
        if leads { text.trim_start().into() } else { text }
    }

    pub fn pass_tag(&mut self) {
        self.gap.clear();
        self.follows_tag = true;
    }

    pub fn finish(&mut self) -> String {
        if self.follows_tag { String::new() } else { take(&mut self.gap) }
    }
}
