//! The vector operations that kernels are written in, and the plain Rust that defines their bits.

use std::array::from_fn;

use half::{bf16, f16};

use super::avx512::Avx512;

pub const LANES: usize = 8;
pub const CACHE_LINE: usize = 64;

/// An instruction set. Holding a value proves that the processor has it.
pub trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    const IS_AVX2: bool = false;

    /// Compiles `work` for this instruction set. That reaches only code which is inlined into it,
    /// so the closure and the kernels that it calls are marked `#[inline(always)]`.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::Vector;
    fn load_f32(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    fn to_f32(self, vector: Self::Vector) -> [f32; LANES];
    fn to_f16(self, vector: Self::Vector) -> [f16; LANES];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger value, or `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The [`total`] of each vector.
    fn totals(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    fn transpose(self, rows: [Self::Vector; LANES]) -> [Self::Vector; LANES];
    /// This is only a hint, so any address will do.
    fn prefetch(self, _address: *const u8) {}
    /// Wider registers, if the processor has them too.
    fn avx512(self) -> Option<Avx512> {
        None
    }
}

#[inline(always)]
pub fn total([a, b, c, d, e, f, g, h]: [f32; LANES]) -> f32 {
    ((a + b) + (c + d)) + ((e + f) + (g + h))
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    fn load_f32(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        values.map(f16::to_f32)
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    fn to_f32(self, vector: Self::Vector) -> [f32; LANES] {
        vector
    }

    fn to_f16(self, vector: Self::Vector) -> [f16; LANES] {
        vector.map(f16::from_f32)
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    fn totals(self, vectors: [Self::Vector; 4]) -> [f32; 4] {
        vectors.map(total)
    }

    fn transpose(self, rows: [Self::Vector; LANES]) -> [Self::Vector; LANES] {
        from_fn(|column| rows.map(|row| row[column]))
    }
}
