//! Jinja as transformers configures it, implemented on minijinja.

mod builtins;
mod render;
mod rewrite;
#[cfg(test)]
mod tests;

pub use render::{ChatTemplate, MAX_PROMPT_BYTES, TemplateError};
