//! Compiles our CUDA kernels at run time, and holds the headers that all of them include.

mod compile;
#[cfg(test)]
pub mod test_support;

pub use compile::{Build, Source, supports};
