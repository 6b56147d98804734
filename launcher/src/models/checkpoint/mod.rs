//! Weight files, checked once before any rank maps them.

mod file;
pub mod header;
mod locate;
mod probe;
mod weight_files;

pub use file::{FileProblem, read_json};
pub use locate::{CheckpointError, locate, open_weights, stamp_weights};
pub use probe::Survey;
pub use weight_files::Listing;

#[cfg(test)]
mod tests;
