//! The kernels in AVX2, FMA and F16C, and for several tokens in AVX-512.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

mod codes;
mod gemm;
mod gemv;
mod round;
mod scales;
mod vectors;
mod vnni;

use crynux_protocol::description::Codes;

use super::{Inputs, Kernel, TILE_TOKENS};
pub use vnni::has_vnni;

/// Whether the processor has AVX2, FMA and F16C.
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// Whether it has AVX-512's F, BW, DQ and VL.
pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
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
    macro_rules! gemv {
        ($module:ident, $tokens:literal, $inputs:ident) => {
            $module::gemv::<$tokens, BITS, IS_INTEGER, IS_FP8>(kernel, tiles, $inputs, sums, stride)
        };
    }
    // With more tokens than these, unpacking the weights into a panel pays.
    match inputs {
        [one] if one.tokens() == 1 => gemv!(gemv, 1, one),
        // SAFETY: the processor has the features.
        [few] if kernel.uses_vnni => unsafe {
            const { assert!(TILE_TOKENS == 6) };
            match few.tokens() {
                2 => gemv!(vnni, 2, few),
                3 => gemv!(vnni, 3, few),
                4 => gemv!(vnni, 4, few),
                5 => gemv!(vnni, 5, few),
                _ => gemv!(vnni, 6, few),
            }
        },
        [two] if two.tokens() == 2 => gemv!(gemv, 2, two),
        [three] if three.tokens() == 3 => gemv!(gemv, 3, three),
        _ => gemm::gemm::<BITS, IS_INTEGER, IS_FP8>(kernel, tiles, inputs, sums, stride),
    }
}
