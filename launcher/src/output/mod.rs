//! From tokens to text, and from text to files.

mod file;
mod reply;
mod stop;
mod stop_filter;
mod text;

pub use file::{wait_for_writes, write_atomically, write_together};
pub use reply::{Ending, Piece, ReplyParser};
pub use stop::StopStrings;
pub use text::{TextStream, answer_text};
