//! Model families: each turns `config.json` into a `Description`, with transformers' defaults.
//!
//! To add a family:
//!
//! 1. Copy `mistral.rs`, declare the module below, and list its `Family` in `registry.rs`. Its
//!    `describe` fills in the family's defaults, calls `llama_like::describe`, sets what differs,
//!    and rejects every option that is not implemented.
//! 2. If its checkpoints do not use Llama's tensor names, add theirs to `tensor_names.rs`.
//! 3. If transformers picks a tokenizer class by its `model_type`, add that rule to
//!    `text/prompt/tokenizer/class.rs`.
//! 4. Add its parameter count to `tests.rs`, a tiny shape to `scripts/reference/modern/shapes.py`,
//!    and the shape's name to `tests/tests/e2e/families.rs`, which compares it with transformers.
//!
//! The worker knows no families. Only a new kind of block needs more: its description and sharding
//! in `protocol`, its cost in `planner`, and its arithmetic in both of the worker's `numerics`.

mod common;
mod gemma;
mod gpt2;
mod llama;
mod llama_like;
mod mistral;
mod moe;
mod phi;
mod qwen;
mod qwen3_5;
mod registry;
mod tensor_names;
mod vision_language;

pub use common::{activation, attention_scale};
pub use registry::{Family, FamilyCompat};
pub use tensor_names::{TensorLocator, TensorNames, TensorSource};

#[cfg(test)]
mod tests;
