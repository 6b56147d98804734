use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

pub fn start(level: Level) {
    let filter = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let on_terminal = io::stderr().is_terminal();
    let logger = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(filter)
        .with_target(false)
        .with_ansi(on_terminal && std::env::var_os("NO_COLOR").is_none())
        // Its default is to report a closed stderr on stderr, with a panic.
        .log_internal_errors(false);
    if on_terminal && level != Level::Debug { logger.without_time().init() } else { logger.init() }
}
