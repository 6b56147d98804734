//! Loads weights: from files, or at random for benchmarks.

mod file_slice;
mod loader;

pub use loader::{Loader, Rows};
