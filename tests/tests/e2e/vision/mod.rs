//! Vision-language models.

mod inputs;
mod towers;
