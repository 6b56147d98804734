//! The kernels for processors.
//!
//! Arithmetic is in float32, on eight lanes whose meaning `simd` fixes for every instruction set.
//! Threads share out outputs and never the terms of a sum, so their number moves no bit.

mod attention;
mod avx2;
mod backend;
mod dots;
mod element;
mod experts;
mod filters;
mod grid;
mod heads;
mod input;
mod kernels;
mod linear;
mod math;
mod panels;
mod product;
mod sampler;
mod simd;
#[cfg(test)]
mod tests;
mod threads;
mod weighted;

pub use backend::Cpu;
#[cfg(test)]
pub use {
    element::Element, input::Input, input::Span, kernels::CpuKernels, simd::Portable,
    threads::Threads,
};
