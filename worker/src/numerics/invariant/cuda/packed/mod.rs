//! The kernels of packed matrices: compiled for each format, tiled for the card, and launched.

mod launch;
pub mod programs;
pub mod tiling;

pub use programs::PackedPrograms;
