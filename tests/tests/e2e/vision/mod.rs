//! Vision-language models.

mod downloads;
mod inputs;
mod towers;
mod ways_in;
