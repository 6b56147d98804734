//! The one decoder: what a forward pass is, whichever numerics compute its blocks.

mod forward;
mod logprobs;
mod model;
mod rules;

pub use forward::{Blocks, forward};
pub use model::{LogitsRecorder, Model, RecordedLogits, SampledTokens};
pub use rules::{Rules, TokenConstraints, seen_tokens_mask};
