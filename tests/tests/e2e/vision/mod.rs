//! Vision-language models.

mod inputs;
