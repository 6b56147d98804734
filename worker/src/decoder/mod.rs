//! The decoder's forward pass and interfaces, which both numerics implement.

mod forward;
mod logprobs;
mod model;
mod rules;

pub use forward::{Blocks, forward};
pub use model::{LogitsRecorder, Model, RecordedLogits, SampledTokens};
pub use rules::{Rules, TokenConstraints, seen_tokens_mask};
