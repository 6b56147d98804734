//! Tests of the CPU kernels.

mod attention;
mod math;
mod matmul;
mod packed;
mod sampler;
mod support;
mod thread_pool;
