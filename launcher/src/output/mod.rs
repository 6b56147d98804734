//! From tokens to text, and from text to files.

mod file;
mod picture;
mod reply;
mod stop;
mod stop_filter;
mod text;

pub use file::{Replacement, wait_for_writes, write_atomically, write_new, write_together};
pub use picture::{encode_png, is_our_png};
pub use reply::{Ending, Piece, ReplyParser};
pub use stop::StopStrings;
pub use text::{TextStream, answer_text};
