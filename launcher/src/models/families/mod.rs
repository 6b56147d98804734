//! Each family's way from `config.json` to a description, with the defaults of transformers.

mod experts;
mod family;
mod gemma;
mod gpt2;
mod llama;
mod mistral;
mod names;
mod phi;
mod qwen;
mod qwen3_5;
mod rotary;
mod vision_language;

pub use family::{Family, Quirks, activation, attention_scale};
pub use names::{Names, Naming, Place};

#[cfg(test)]
mod tests;
