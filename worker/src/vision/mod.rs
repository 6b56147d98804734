//! The vision tower, which every rank that embeds holds whole.
//!
//! Both numerics run it on libtorch's kernels, in transformers' order. Under `reference` all of a
//! job's pictures pass through each matmul together, and under `invariant` one at a time.

mod attention;
mod blocks;
mod gemma;
mod input;
mod layout;
mod pixtral;
mod positions;
mod rope;
mod tower;

pub use tower::Tower;
