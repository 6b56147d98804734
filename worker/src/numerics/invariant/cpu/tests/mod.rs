//! Tests of the CPU kernels.

mod attention;
mod math;
mod matmul;
mod sampler;
mod support;
mod thread_pool;
