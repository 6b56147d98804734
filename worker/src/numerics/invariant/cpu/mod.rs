//! The `invariant` backend for the CPU.
//!
//! Arithmetic is in float32, on eight lanes whose meaning `simd` fixes for every instruction set.
//! Threads divide the outputs and never the terms of a sum, so their number does not change the
//! result.

mod attention;
mod avx2;
mod avx512;
mod backend;
mod element;
mod experts;
mod filters;
mod fp8;
mod gemm;
mod gemv;
mod heads;
mod input;
mod kernels;
mod linear_attention;
mod math;
mod matmul;
mod noise;
mod pages;
mod registers;
mod router;
mod sampler;
mod simd;
#[cfg(test)]
mod tests;
mod thread_pool;
mod views;
mod weighted_sum;
mod weights;

pub use backend::Cpu;
#[cfg(test)]
pub use {
    element::Element, input::Input, input::Span, kernels::CpuKernels, simd::Portable,
    thread_pool::ThreadPool,
};
