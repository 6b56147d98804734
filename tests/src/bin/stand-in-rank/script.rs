//! One slot's injections, and the faults that need no connection.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::{env, process, thread};

use crynux_protocol::job::Token;
use crynux_protocol::links::Transport;
use crynux_tests::injection::{
    CARDS_FILE, Fault, Injection, JOURNAL_FILE, Moment, SCRIPT_FILE, TRANSPORTS,
};

use crate::Result;

pub struct Script {
    folder: PathBuf,
    slot: usize,
    injections: Vec<Injection>,
    /// Those of the latest join, as the value of [`TRANSPORTS`].
    transports: String,
}

impl Script {
    pub fn read() -> Result<Self> {
        let [link, slot] = &env::args().collect::<Vec<_>>()[..] else {
            return Err("stand-in-rank is started by crynux-launch --rank-program".into());
        };
        let folder = PathBuf::from(link).with_file_name("");
        let injections = serde_json::from_slice(&fs::read(folder.join(SCRIPT_FILE))?)?;
        let slot = slot.trim_start_matches("--slot=").parse()?;
        Ok(Self { folder, slot, injections, transports: String::new() })
    }

    pub fn set_transports(&mut self, transports: &[Transport]) -> Result<()> {
        self.transports = Vec::from_iter(transports.iter().map(Transport::to_string)).join(",");
        self.note(&format!("{TRANSPORTS}={}", self.transports))
    }

    pub fn note(&self, event: &str) -> Result<()> {
        let path = self.folder.join(JOURNAL_FILE);
        let mut journal = File::options().create(true).append(true).open(path)?;
        Ok(journal.write_all(format!("{} {event}\n", self.slot).as_bytes())?)
    }

    /// Acts the moment's injections, up to the first that changes the rank's answer, which it returns.
    pub fn inject(&self, moment: Moment, prompt: &[Token]) -> Result<Option<Fault>> {
        self.note(&format!("{moment:?}"))?;
        for (index, injection) in self.injections.iter().enumerate() {
            let is_set = |(name, value): &(String, String)| match name.as_str() {
                TRANSPORTS => self.transports == *value,
                _ => env::var(name).as_ref() == Ok(value),
            };
            let is_first = || File::create_new(self.folder.join(format!("acted-{index}"))).is_ok();
            let applies = (injection.slot, injection.moment) == (self.slot, moment)
                && (injection.unless.is_empty() || !injection.unless.iter().all(is_set))
                && injection.under.is_none_or(|token| prompt.contains(&token))
                && (!injection.once || is_first());
            match &injection.fault {
                _ if !applies => {}
                Fault::Exit(code) => process::exit(*code),
                Fault::Raise(signal) => raise(*signal),
                Fault::Stall => loop {
                    thread::park();
                },
                Fault::Print(line, times) => eprint!("{}", format!("{line}\n").repeat(*times)),
                Fault::SetCards(cards) => {
                    let draft = self.folder.join("next-cards");
                    fs::write(&draft, cards)?;
                    fs::rename(draft, self.folder.join(CARDS_FILE))?;
                }
                answer => return Ok(Some(answer.clone())),
            }
        }
        Ok(None)
    }
}

/// Leaves no core file.
fn raise(signal: i32) {
    // SAFETY: these calls take no pointers, and the default action is always a valid one.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
