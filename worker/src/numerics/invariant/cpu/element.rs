//! The dtypes that tensors are stored in, and their conversion to and from float32.

use std::ops::{Deref, DerefMut};

use half::{bf16, f16};
use tch::{Kind, Tensor};

use super::simd::{CACHE_LINE, LANES, Simd};
use crate::sys::host_memory::{bytes, bytes_mut};

/// # Safety
/// Any bits must be a valid value.
pub unsafe trait Element: Copy + Default + Send + Sync + 'static {
    const KIND: Kind;

    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector;
    /// Rounds to nearest, ties to even.
    fn round<S: Simd>(simd: S, values: &[f32; LANES]) -> [Self; LANES];
}

// SAFETY: any bits are a float.
unsafe impl Element for f32 {
    const KIND: Kind = Kind::Float;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f32(values)
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, values: &[f32; LANES]) -> [Self; LANES] {
        *values
    }
}

// SAFETY: any bits are a float.
unsafe impl Element for f16 {
    const KIND: Kind = Kind::Half;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn round<S: Simd>(simd: S, values: &[f32; LANES]) -> [Self; LANES] {
        simd.to_f16(simd.load_f32(values))
    }
}

// SAFETY: any bits are a float.
unsafe impl Element for bf16 {
    const KIND: Kind = Kind::BFloat16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_bf16(values)
    }

    /// This avoids the branches of `bf16::from_f32`, so that it is vectorised.
    #[inline(always)]
    fn round<S: Simd>(_: S, values: &[f32; LANES]) -> [Self; LANES] {
        let mut rounded = [Self::ZERO; LANES];
        for (rounded, value) in rounded.iter_mut().zip(values) {
            let bits = value.to_bits();
            let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if value.is_nan() { f32::NAN.to_bits() } else { nearest };
            *rounded = Self::from_bits((bits >> 16) as u16);
        }
        rounded
    }
}

pub fn elements<E: Element>(tensor: &Tensor) -> &[E] {
    // SAFETY: any bits are an `Element`.
    let (unaligned, elements, _) = unsafe { bytes(tensor).align_to() };
    assert!(unaligned.is_empty() && tensor.kind() == E::KIND);
    elements
}

pub fn elements_mut<E: Element>(tensor: &mut Tensor) -> &mut [E] {
    assert!(tensor.kind() == E::KIND);
    // SAFETY: any bits are an `Element`.
    let (unaligned, elements, _) = unsafe { bytes_mut(tensor).align_to_mut() };
    assert!(unaligned.is_empty());
    elements
}

/// The first [`LANES`] values, with zeros for those that are missing.
#[inline(always)]
pub fn padded<E: Element>(values: &[E]) -> [E; LANES] {
    if let Some(whole) = values.first_chunk() {
        return *whole;
    }
    let mut padded = [E::default(); LANES];
    padded[..values.len()].copy_from_slice(values);
    padded
}

/// Converts `values` into the start of `wide`.
#[inline(always)]
pub fn widen<S: Simd, E: Element>(simd: S, values: &[E], wide: &mut [f32]) {
    let (vectors, rest) = values.as_chunks();
    let (wide_vectors, wide_rest) = wide[..values.len()].as_chunks_mut();
    for (wide, values) in wide_vectors.iter_mut().zip(vectors) {
        *wide = simd.to_f32(E::load(simd, values));
    }
    if !rest.is_empty() {
        wide_rest.copy_from_slice(&simd.to_f32(E::load(simd, &padded(rest)))[..rest.len()]);
    }
}

/// Rounds the start of `wide` into `values`.
#[inline(always)]
pub fn narrow<S: Simd, E: Element>(simd: S, wide: &[f32], values: &mut [E]) {
    let (wide_vectors, wide_rest) = wide[..values.len()].as_chunks();
    let (vectors, rest) = values.as_chunks_mut();
    for (values, wide) in vectors.iter_mut().zip(wide_vectors) {
        *values = E::round(simd, wide);
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&E::round(simd, &padded(wide_rest))[..wide_rest.len()]);
    }
}

/// Adds `values` to the start of `sums`.
#[inline(always)]
pub fn add_to<S: Simd, E: Element>(simd: S, values: &[E], sums: &mut [f32]) {
    let (vectors, rest) = values.as_chunks();
    let (sum_vectors, sum_rest) = sums[..values.len()].as_chunks_mut();
    for (sum, values) in sum_vectors.iter_mut().zip(vectors) {
        *sum = simd.to_f32(simd.add(simd.load_f32(sum), E::load(simd, values)));
    }
    if !rest.is_empty() {
        for (sum, value) in sum_rest.iter_mut().zip(simd.to_f32(E::load(simd, &padded(rest)))) {
            *sum += value;
        }
    }
}

/// Floats that start on a cache line, so that no vector straddles two.
pub struct AlignedFloats {
    storage: Vec<f32>,
    start: usize,
}

impl AlignedFloats {
    pub fn zeros(count: usize) -> Self {
        let mut storage = vec![0f32; count + CACHE_LINE / size_of::<f32>()];
        let start = storage.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        storage.truncate(start + count);
        Self { storage, start }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut copy = Self::zeros(values.len());
        copy.copy_from_slice(values);
        copy
    }
}

impl Deref for AlignedFloats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..]
    }
}

impl DerefMut for AlignedFloats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..]
    }
}
