//! Vision-language models.

mod inputs;
mod towers;
mod ways_in;
