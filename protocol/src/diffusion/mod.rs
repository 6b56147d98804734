//! Image generation as the ranks see it: networks, and numbers that say what to do with them.

mod job;
mod pipeline;
mod stroke;

pub use job::*;
pub use pipeline::*;
pub use stroke::{Image, Painted, Stroke};
