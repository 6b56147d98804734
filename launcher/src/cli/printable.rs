//! Keeps a model's text from commanding a terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;

use super::options::print;

/// A file or a pipe gets the model's very bytes.
pub fn print_answer(text: &str) -> Result<()> {
    match io::stdout().is_terminal() {
        true => print(&printable(text)),
        false => print(text),
    }
}

/// Spells out control characters, other than line breaks and tabs, as in `\u{1b}`.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_control_characters_are_spelled_out() {
        assert_eq!(printable("é\\ \"a\"\t👩‍🔬\n"), "é\\ \"a\"\t👩‍🔬\n");
        assert_eq!(printable("\x1b]0;x\x07\r\x7f\u{9b}2J"), r"\u{1b}]0;x\u{7}\r\u{7f}\u{9b}2J");
    }
}
