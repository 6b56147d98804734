//! Loads weights: from files, or at random for benchmarks. File formats end here.

mod file_slice;
mod loader;
mod matrix;
mod packer;
mod random;
mod readers;
mod stacking;
mod target;

pub use loader::{Loader, Rows};
pub use matrix::{Matrix, Packed, Segment};
