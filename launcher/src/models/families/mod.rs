//! Each family's way from `config.json` to a description, with the defaults of transformers.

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

pub use registry::{Family, Quirks, activation, attention_scale};
pub use tensor_names::{Names, Naming, Place};

#[cfg(test)]
mod tests;
