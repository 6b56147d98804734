//! Model families: each turns `config.json` into a `Description`, with transformers' defaults.
//!
//! `mistral.rs` is the shortest example, and `docs/contributing.md` has the steps for adding one.

mod common;
mod gemma;
mod gemma4;
mod glm;
mod gpt2;
mod gpt_oss;
mod llama;
mod llama_like;
mod mistral;
mod mistral3;
mod moe;
mod phi;
mod qwen;
mod qwen3_5;
mod registry;
mod tensor_names;
mod tensor_source;
mod vision_language;

pub use common::{activation, attention_scale};
pub use registry::{Family, FamilyCompat};
pub use tensor_names::{PREDICTION_HEAD, TensorLocator, TensorNames};
pub use tensor_source::TensorSource;

#[cfg(test)]
mod tests;
