//! The `invariant` backend for a card: our own kernels, with each decode step as one graph.

mod abi;
mod attention;
mod attention_programs;
mod backend;
mod experts;
mod host_experts;
mod kernels;
mod linear_attention;
mod matmul;
mod narrow;
mod packed;
mod prefill_matmul;
mod programs;
mod rows;
mod segments;
#[cfg(test)]
mod tests;
mod tiling;

pub use backend::Cuda;
