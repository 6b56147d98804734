//! Weight files, checked once before any rank maps them.

mod file;
pub mod header;
mod listing;
mod locate;
mod survey;

pub use file::{FileProblem, read_json};
pub use listing::Listing;
pub use locate::{CheckpointError, locate, open_weights, stamp_weights};
pub use survey::Survey;

#[cfg(test)]
mod tests;
