//! Sets up logging to stderr, and to a node's log file.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, OnceLock, PoisonError};

use chrono::{SecondsFormat, Utc};

use super::log_file::LogFile;
use crate::crynux::node::LogSettings;

static FILE: OnceLock<Mutex<LogFile>> = OnceLock::new();
static WRITE_LINE: OnceLock<WriteLine> = OnceLock::new();

type WriteLine = fn(&[u8]) -> io::Result<()>;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
}

/// `file` gets a copy of the log, and sets the level unless `level` does.
pub fn start(level: Option<Level>, file: Option<&LogSettings>) {
    let level = match level {
        Some(Level::Error) => tracing::Level::ERROR,
        Some(Level::Warn) => tracing::Level::WARN,
        Some(Level::Info) => tracing::Level::INFO,
        Some(Level::Debug) => tracing::Level::DEBUG,
        None => file.map_or(tracing::Level::INFO, |file| file.level),
    };
    let is_interactive = io::stderr().is_terminal() && file.is_none();
    let logger = tracing_subscriber::fmt()
        .with_writer(|| LogWriter)
        .with_max_level(level)
        .with_target(false)
        .with_ansi(is_interactive && std::env::var_os("NO_COLOR").is_none())
        // Its default is to report a closed stderr on stderr, with a panic.
        .log_internal_errors(false);
    if is_interactive && level != tracing::Level::DEBUG {
        logger.without_time().init();
    } else {
        logger.init();
    }
    if let Some(LogSettings { dir, filename, max_bytes, backups, .. }) = file {
        let path = dir.join(filename);
        match LogFile::open(&path, *max_bytes, *backups) {
            Ok(file) => drop(FILE.set(Mutex::new(file))),
            Err(error) => tracing::warn!("cannot keep a log in {}: {error}", path.display()),
        }
    }
}

/// From now on each line goes to `write_line` in place of stderr.
pub fn write_with(write_line: WriteLine) {
    let _ = WRITE_LINE.set(write_line);
}

/// Logs the error that ends the process, which is printed on stderr separately.
pub fn to_file_only(error: impl Display) {
    let now = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
    append(format!("{now} ERROR {error}\n").as_bytes());
}

fn append(line: &[u8]) {
    if let Some(file) = FILE.get() {
        // A full disk must not keep the line from stderr.
        let _ = file.lock().unwrap_or_else(PoisonError::into_inner).append(line);
    }
}

/// Each write is one whole line.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        append(line);
        match WRITE_LINE.get() {
            Some(write_line) => write_line(line)?,
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
