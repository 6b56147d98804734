//! Vision-language models.

mod downloads;
mod inputs;
mod stripped;
mod towers;
mod ways_in;
