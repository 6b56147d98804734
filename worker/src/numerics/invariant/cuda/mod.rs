//! The `invariant` backend for a card: our own kernels, with each decode step as one graph.

mod abi;
mod attention;
mod backend;
mod experts;
mod linear;
mod pass;
mod programs;
mod prompt_product;
mod rows;
#[cfg(test)]
mod tests;

pub use backend::Cuda;
