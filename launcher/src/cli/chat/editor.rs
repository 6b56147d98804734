//! Reads messages from the terminal, with line editing. Nothing that is typed goes to the disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::MemHistory;
use rustyline::validate::Validator;
use rustyline::{Behavior, CompletionType, Config, ExternalPrinter, Helper};

use super::screen;
use crate::util::os::{TerminalMode, unread_bytes};

const PROMPT: &str = ">>> ";
const CONTINUATION_PROMPT: &str = "... ";
const BRACKETED_PASTE_OFF: &[u8] = b"\x1b[?2004l";
/// A line that takes longer than this to come is no part of a paste.
const PASTE_GAP: Duration = Duration::from_millis(100);

static ORIGINAL_MODE: OnceLock<TerminalMode> = OnceLock::new();

pub struct Editor {
    lines: rustyline::Editor<LiteralTab, MemHistory>,
    /// Prints above the prompt. A terminal that cannot edit lines has none.
    printer: Option<mpsc::Sender<String>>,
}

impl Editor {
    pub fn new() -> Result<Self> {
        let mode = TerminalMode::of(io::stdin().as_fd()).context("cannot read the terminal")?;
        let _ = ORIGINAL_MODE.set(mode);
        // The prompt goes to the terminal even if the answers go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let config = config.completion_type(CompletionType::List).build();
        let mut lines = rustyline::Editor::with_history(config, MemHistory::new())?;
        lines.set_helper(Some(LiteralTab));
        let printer = lines.create_external_printer().ok().map(|mut printer| {
            // Printing may block until the next prompt, and the engine's thread logs.
            let (sender, texts) = mpsc::channel();
            thread::spawn(move || texts.into_iter().try_for_each(|text| printer.print(text)));
            sender
        });
        Ok(Self { lines, printer })
    }

    /// The next message that is not blank, or `None` after Ctrl-D.
    pub fn read(&mut self) -> Result<Option<String>> {
        let mut message = String::new();
        loop {
            let prompt = if message.is_empty() { PROMPT } else { CONTINUATION_PROMPT };
            match self.read_adjacent_lines(prompt) {
                Ok(line) if line.ends_with('\\') => message.extend([&line[..line.len() - 1], "\n"]),
                Ok(line) if line.trim().is_empty() && message.trim().is_empty() => message.clear(),
                Ok(line) => {
                    message += &line;
                    self.lines.add_history_entry(&message)?;
                    return Ok(Some(message));
                }
                Err(ReadlineError::Interrupted) => {
                    message.clear();
                    screen::note("Ctrl-D or /exit ends the chat.");
                }
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    message.clear();
                    screen::note("error: the terminal sent text that is not UTF-8");
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }

    /// A line, and those that came with it. The terminal marks a paste only at the prompt, and not
    /// every terminal does, so the sign is that more input is waiting.
    fn read_adjacent_lines(&mut self, mut prompt: &str) -> rustyline::Result<String> {
        let waiting = || unread_bytes(io::stdin().as_fd()) as usize;
        let (mut text, typed_ahead, mut is_pasting) = (String::new(), waiting(), false);
        loop {
            let start = Instant::now();
            text += &screen::while_editing(self.printer.clone(), || self.lines.readline(prompt))?;
            text.push('\n');
            let left = typed_ahead.saturating_sub(text.len());
            // rustyline hides what it has read ahead, so a paste of unknown length ends at Enter.
            is_pasting = waiting() > left || (is_pasting && start.elapsed() < PASTE_GAP);
            if left == 0 && !is_pasting {
                text.pop();
                return Ok(text);
            }
            prompt = CONTINUATION_PROMPT;
        }
    }
}

/// Makes Tab insert a tab, which rustyline would drop from a paste that is not marked.
struct LiteralTab;

impl Completer for LiteralTab {
    type Candidate = String;

    fn complete(
        &self,
        _: &str,
        cursor: usize,
        _: &rustyline::Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        Ok((cursor, vec!["\t".into()]))
    }
}

impl Hinter for LiteralTab {
    type Hint = String;
}

impl Highlighter for LiteralTab {}
impl Validator for LiteralTab {}
impl Helper for LiteralTab {}

/// For a signal that ends the process at the prompt, where the terminal is in raw mode.
pub fn restore_terminal() {
    if ORIGINAL_MODE.get().is_some_and(|mode| mode.restore(io::stdin().as_fd())) {
        let terminal = File::options().write(true).open("/dev/tty");
        let _ = terminal.and_then(|mut it| it.write_all(&[BRACKETED_PASTE_OFF, b"\n"].concat()));
    }
}
