//! The steps that every request for work takes.

pub mod body;
pub mod json_size;
pub mod queue;
