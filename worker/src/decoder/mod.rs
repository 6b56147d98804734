//! The one decoder: what a forward pass is, whichever numerics compute its blocks.

mod forward;
mod logprobs;
mod model;
mod rules;

pub use forward::{Blocks, forward};
pub use model::{Evidence, LogitsRecorder, Model, Picked};
pub use rules::{Restriction, Rules, seen_in};
