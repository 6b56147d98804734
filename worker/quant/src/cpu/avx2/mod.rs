//! The kernels in AVX2, FMA and F16C.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

mod codes;
mod gemm;
mod gemv;
mod round;
mod scales;
mod vectors;

use crynux_protocol::description::Codes;

use super::{Inputs, Kernel};

/// Whether the processor has AVX2, FMA and F16C.
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn inputs(kernel: &Kernel, values: &[f32]) -> Inputs {
    Inputs::new(kernel, values, |values, integers| round::round(values, integers))
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(kernel: &Kernel, tiles: &[u8], inputs: &[Inputs], sums: &mut [f32], stride: usize) {
    match kernel.tiles.format.codes {
        Codes::Integer { bits: 2 } => run::<2, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::Integer { bits: 3 } => run::<3, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::Integer { bits: 4 } => run::<4, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::Integer { bits: 5 } => run::<5, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::Integer { bits: 6 } => run::<6, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::Integer { .. } => run::<8, true, false>(kernel, tiles, inputs, sums, stride),
        Codes::E2m1 | Codes::Iq4 => run::<4, false, false>(kernel, tiles, inputs, sums, stride),
        Codes::E4m3 => run::<8, false, true>(kernel, tiles, inputs, sums, stride),
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn run<const BITS: usize, const IS_INTEGER: bool, const IS_FP8: bool>(
    kernel: &Kernel,
    tiles: &[u8],
    inputs: &[Inputs],
    sums: &mut [f32],
    stride: usize,
) {
    match inputs {
        [inputs] if inputs.tokens() == 1 => {
            gemv::gemv::<BITS, IS_INTEGER, IS_FP8>(kernel, tiles, inputs, sums);
        }
        _ => gemm::gemm::<BITS, IS_INTEGER, IS_FP8>(kernel, tiles, inputs, sums, stride),
    }
}
