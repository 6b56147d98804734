//! Finds and validates a model's weight files, before any rank maps them.

mod contents;
mod file;
pub mod header;
mod integer_groups;
mod locate;
mod probe;
mod quantized;
mod weight_files;

pub use file::{FileProblem, file_names, open as open_file, read_json};
pub use locate::{CheckpointError, locate, open_weights, stamp_weights};
pub use probe::CheckpointProbe;
pub use weight_files::{INDEX, WeightFiles};

#[cfg(test)]
mod tests;
