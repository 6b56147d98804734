//! Tests of the CPU kernels.

mod attention;
mod draws;
mod linear_attention;
mod math;
mod matmul;
mod packed;
mod router;
mod sampler;
mod support;
mod thread_pool;
