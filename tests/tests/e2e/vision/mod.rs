//! Vision-language models.

mod downloads;
mod inputs;
mod settings;
mod stripped;
mod towers;
mod ways_in;
