//! Shares the terminal among answers, reasoning, notes, log lines and the prompt. Only answers go
//! to stdout.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use anyhow::Result;

use crate::cli::logging;
use crate::cli::printable::{print_answer, printable};

const DIM: &str = "\x1b[2m";
const RESET: &str = "\x1b[0m";

static SCREEN: Mutex<Screen> = Mutex::new(Screen { open_line: None, above_prompt: None });

struct Screen {
    /// What the cursor's line holds, unless it is empty.
    open_line: Option<Text>,
    /// Set while a line is being edited.
    above_prompt: Option<mpsc::Sender<String>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Text {
    Answer,
    Reasoning,
}

fn screen() -> MutexGuard<'static, Screen> {
    SCREEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Screen {
    fn end_line(&mut self) {
        if self.open_line.take().is_some() && io::stderr().is_terminal() {
            let _ = writeln!(io::stderr());
        }
    }

    fn wrote(&mut self, kind: Text, text: &str) {
        self.open_line = (!text.ends_with('\n')).then_some(kind);
    }
}

/// From now on a log line starts on a line of its own, and leaves the prompt whole.
pub fn take_over_log() {
    if io::stderr().is_terminal() {
        logging::write_with(|line| {
            let mut screen = screen();
            if let Some(printer) = &screen.above_prompt {
                return printer
                    .send(String::from_utf8_lossy(line).into())
                    .map_err(io::Error::other);
            }
            screen.end_line();
            io::stderr().write_all(line)
        });
    }
}

pub fn while_editing<T>(printer: Option<mpsc::Sender<String>>, edit: impl FnOnce() -> T) -> T {
    screen().above_prompt = printer;
    let edited = edit();
    screen().above_prompt = None;
    edited
}

pub fn answer(text: &str) -> Result<()> {
    let mut screen = screen();
    if screen.open_line == Some(Text::Reasoning) {
        screen.end_line();
        let _ = writeln!(io::stderr());
    }
    match io::stdout().is_terminal() {
        true => screen.wrote(Text::Answer, text),
        // A slow reader must not hold up the log.
        false => drop(screen),
    }
    print_answer(text)
}

/// Only a terminal shows reasoning, since a log should hold nothing of a conversation.
pub fn reasoning(text: &str) {
    if io::stderr().is_terminal() {
        let is_plain = std::env::var_os("NO_COLOR").is_some();
        let (start, end) = if is_plain { ("", "") } else { (DIM, RESET) };
        let mut screen = screen();
        screen.wrote(Text::Reasoning, text);
        let _ = io::stderr().write_all([start, &printable(text), end].concat().as_bytes());
    }
}

/// A line of our own. It may quote a model's template.
pub fn note(text: &str) {
    let mut screen = screen();
    screen.end_line();
    let _ = writeln!(io::stderr(), "{}", printable(text));
}
