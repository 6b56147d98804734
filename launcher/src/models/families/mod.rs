//! Each family's way from `config.json` to a description, with the defaults of transformers.

mod family;
mod gpt2;
mod llama;
mod mistral;
mod names;
mod qwen;
mod rotary;

pub use family::Family;
pub use names::Names;

#[cfg(test)]
mod tests;
