//! The one decoder: what a forward pass is, whichever numerics compute its blocks.

mod forward;
mod logprobs;
mod model;
mod rope;
mod rules;

pub use forward::{Blocks, forward};
pub use model::{Evidence, Features, LogitsRecorder, Model, Picked};
pub use rope::Frequencies;
pub use rules::{Restriction, Rules, seen_in};
