//! Registers of one or two vectors, for the kernels whose speed the multipliers limit.
//!
//! Lanes never meet here, so the width of a register changes no bit.

use super::element::Element;
use super::simd::{LANES, Simd};

pub trait Registers: Copy {
    type Register: Copy;
    /// How many vectors lie side by side in a register.
    const VECTORS: usize;

    /// See [`Simd::vectorize`].
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::Register;
    /// The first [`Self::VECTORS`] of `vectors`.
    fn load<E: Element>(self, vectors: &[[E; LANES]]) -> Self::Register;
    /// As many copies of `vector`.
    fn repeat<E: Element>(self, vector: &[E; LANES]) -> Self::Register;
    fn mul_add(self, a: Self::Register, b: Self::Register, c: Self::Register) -> Self::Register;
    fn vector(self, register: Self::Register, index: usize) -> [f32; LANES];
}

/// An instruction set's own vectors.
#[derive(Clone, Copy)]
pub struct OneVector<S>(pub S);

impl<S: Simd> Registers for OneVector<S> {
    type Register = S::Vector;
    const VECTORS: usize = 1;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> S::Vector {
        self.0.splat(value)
    }

    #[inline(always)]
    fn load<E: Element>(self, vectors: &[[E; LANES]]) -> S::Vector {
        E::load(self.0, &vectors[0])
    }

    #[inline(always)]
    fn repeat<E: Element>(self, vector: &[E; LANES]) -> S::Vector {
        E::load(self.0, vector)
    }

    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, c)
    }

    #[inline(always)]
    fn vector(self, register: S::Vector, _: usize) -> [f32; LANES] {
        self.0.to_f32(register)
    }
}

/// A `for` over at most four indices of an array of registers, written out. The compiler does not
/// always unroll a loop, and then the whole array stays in memory.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:block) => {
        const { assert!($count <= 4) };
        unrolled!($index in $count => $body, 0 1 2 3)
    };
    ($index:ident in $count:expr => $body:block, $($value:literal)*) => {
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })*
    };
}
pub(super) use unrolled;
