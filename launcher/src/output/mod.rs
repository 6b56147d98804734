//! From tokens to text, and from text to files.

mod file;
mod text;

pub use file::{wait_for_writes, write_atomically};
pub use text::{TextStream, answer_text};
