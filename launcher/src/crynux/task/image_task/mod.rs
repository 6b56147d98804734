//! An image task, from its JSON to the files and the hashes that the network compares.

mod hash;
mod scheduler;
mod task;
#[cfg(test)]
mod tests;

pub use hash::PerceptionHash;
pub use task::{ImageTask, MAX_IMAGES, image_path, stock_pipeline_spec};
