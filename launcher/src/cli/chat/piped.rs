//! A turn for each line of stdin. No line is a command, and the first error ends the chat.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};

use super::session::Session;
use crate::text::chat::{Message, Role};
use crate::text::prompt::MAX_PROMPT_BYTES;

pub fn run(mut session: Session) -> Result<()> {
    for number in 1.. {
        let line = read_line().with_context(|| format!("cannot read line {number} of stdin"))?;
        let Some(line) = line else { break };
        let text = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if !text.trim().is_empty() {
            let message = Message::text(Role::User, text);
            session
                .ask(message, std::future::pending())
                .with_context(|| format!("line {number}"))?;
        }
    }
    Ok(())
}

fn read_line() -> Result<Option<String>> {
    let mut line = Vec::new();
    io::stdin().lock().take(MAX_PROMPT_BYTES as u64 + 1).read_until(b'\n', &mut line)?;
    ensure!(line.len() <= MAX_PROMPT_BYTES, "it has more than {MAX_PROMPT_BYTES} bytes");
    let line = String::from_utf8(line).ok().context("it is not UTF-8")?;
    Ok(Some(line).filter(|line| !line.is_empty()))
}
