//! Prefill matmuls, by cuBLASLt wherever that gives the bits of our own kernel.
//!
//! Ruling split-K out is not enough, since some of its kernels cut the depth in other ways. So each
//! shape's kernel is tried once on the card, on random values.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::sys::blas::{Blas, MatmulAlgorithm, Shape};
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Kernel};

/// A block of any of our prefill matmuls has this many threads, tokens and matrix rows.
pub const THREADS: usize = 128;
pub const TILE_TOKENS: usize = 64;
pub const TILE_OUTPUTS: usize = 128;
/// cuBLASLt's kernels need this of an address.
const BLAS_ALIGNMENT: u64 = 16;
/// The fewest sums worth comparing. Another order shows in only a few rounded sums in ten thousand,
/// so fewer could agree by luck.
const MIN_COMPARED_SUMS: i64 = 1 << 18;

pub struct PrefillMatmuls {
    blas: Blas,
    stream: Stream,
    /// Each shape's algorithm, or `None` where none of cuBLASLt's gave our bits.
    chosen: RefCell<HashMap<Shape, Option<MatmulAlgorithm>>>,
}

impl PrefillMatmuls {
    pub fn new(stream: Stream) -> Result<Self> {
        Ok(Self { blas: Blas::new()?, stream, chosen: RefCell::default() })
    }

    /// Fills `sums`, which may be some columns of a tensor, with `input` times the transpose of
    /// `matrix`, rounded once.
    pub fn multiply(
        &self,
        own: &Kernel,
        input: &Tensor,
        matrix: &Tensor,
        sums: &Tensor,
    ) -> Result<()> {
        if !Address::of(sums).is_aligned(BLAS_ALIGNMENT) {
            return self.multiply_with_own_kernel(own, input, matrix, sums);
        }
        let mut chosen = self.chosen.borrow_mut();
        let algorithm = match chosen.entry(Shape::of(input, sums)?) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.choose(own, input, matrix, sums)?),
        };
        match algorithm {
            Some(algorithm) => self.blas.matmul(algorithm, input, matrix, sums, self.stream),
            None => self.multiply_with_own_kernel(own, input, matrix, sums),
        }
    }

    /// Overwrites `sums`.
    fn choose(
        &self,
        own: &Kernel,
        like: &Tensor,
        matrix: &Tensor,
        sums: &Tensor,
    ) -> Result<Option<MatmulAlgorithm>> {
        let shape = Shape::of(like, sums)?;
        if shape.tokens * shape.outputs < MIN_COMPARED_SUMS {
            return Ok(None);
        }
        let input = like.f_randn_like()?;
        let expected = Tensor::f_empty(sums.size(), (shape.kind, sums.device()))?;
        self.multiply_with_own_kernel(own, &input, matrix, &expected)?;
        for (index, algorithm) in
            self.blas.algorithms_without_split_k(shape)?.into_iter().enumerate()
        {
            self.blas.matmul(&algorithm, &input, matrix, sums, self.stream)?;
            if sums.f_view_dtype(Kind::Int16)?.f_equal(&expected.f_view_dtype(Kind::Int16)?)? {
                tracing::debug!("{shape:?} runs on cuBLASLt's choice {}", index + 1);
                return Ok(Some(algorithm));
            }
        }
        tracing::debug!(
            "{shape:?} runs on our own kernel, since none of cuBLASLt's gives its bits"
        );
        Ok(None)
    }

    fn multiply_with_own_kernel(
        &self,
        own: &Kernel,
        input: &Tensor,
        matrix: &Tensor,
        sums: &Tensor,
    ) -> Result<()> {
        let Shape { tokens, outputs, depth, width, .. } = Shape::of(input, sums)?;
        let grid = [tokens as usize / TILE_TOKENS, (outputs as usize).div_ceil(TILE_OUTPUTS), 1];
        let [input, matrix, sums] = [input, matrix, sums].map(Address::of);
        let [width, outputs, depth] = [width, outputs, depth].map(|size| size as i32);
        own.launch(self.stream, grid, THREADS, &[&input, &matrix, &sums, &width, &outputs, &depth])
    }
}
