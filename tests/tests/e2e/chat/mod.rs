//! `chat`, on a pipe and on a pseudo-terminal, and the options that it shares with `run`.

mod interactive;
mod piped;
mod rig;
mod terminal;
