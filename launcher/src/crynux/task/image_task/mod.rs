//! An image task, from its JSON to the files and the hashes that the network compares.

mod hash;
mod scheduler;
mod task;
#[cfg(test)]
mod tests;

pub use crate::imagegen::{ImageSize, MAX_PIXELS};
pub use hash::PerceptionHash;
pub use scheduler::Scheduler;
pub use task::{ImageTask, Lora, MAX_GUIDANCE, MAX_IMAGES, MAX_SEED, MAX_STEPS, PipelineSpec};
