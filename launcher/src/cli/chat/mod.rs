//! `chat`: a conversation in the terminal, or a turn for each line of a pipe.

mod args;
mod editor;
mod history;
mod interactive;
mod piped;
mod screen;
mod session;

pub use args::{Args, main};
pub use editor::restore_terminal;
