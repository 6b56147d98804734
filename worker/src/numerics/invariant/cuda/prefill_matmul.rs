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

const TILE_TOKENS: usize = 64;
const TILE_OUTPUTS: usize = 128;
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

    /// `input` times the transpose of `matrix`, rounded once.
    pub fn multiply(&self, own: &Kernel, input: &Tensor, matrix: &Tensor) -> Result<Tensor> {
        let ((tokens, depth), (outputs, _)) = (input.size2()?, matrix.size2()?);
        let shape = Shape { tokens, outputs, depth, kind: input.f_kind()? };
        let mut chosen = self.chosen.borrow_mut();
        let algorithm = match chosen.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.choose(own, shape, input, matrix)?),
        };
        match algorithm {
            Some(algorithm) => self.blas.matmul(algorithm, input, matrix, self.stream),
            None => self.multiply_with_own_kernel(own, input, matrix),
        }
    }

    fn choose(
        &self,
        own: &Kernel,
        shape: Shape,
        like: &Tensor,
        matrix: &Tensor,
    ) -> Result<Option<MatmulAlgorithm>> {
        if shape.tokens * shape.outputs < MIN_COMPARED_SUMS {
            return Ok(None);
        }
        let input = like.f_randn_like()?;
        let expected =
            self.multiply_with_own_kernel(own, &input, matrix)?.f_view_dtype(Kind::Int16)?;
        for (index, algorithm) in
            self.blas.algorithms_without_split_k(shape)?.into_iter().enumerate()
        {
            let sums = self.blas.matmul(&algorithm, &input, matrix, self.stream)?;
            if sums.f_view_dtype(Kind::Int16)?.f_equal(&expected)? {
                tracing::debug!("{shape:?} runs on cuBLASLt's choice {}", index + 1);
                return Ok(Some(algorithm));
            }
        }
        tracing::debug!(
            "{shape:?} runs on our own kernel, since none of cuBLASLt's gives its bits"
        );
        Ok(None)
    }

    pub(super) fn multiply_with_own_kernel(
        &self,
        own: &Kernel,
        input: &Tensor,
        matrix: &Tensor,
    ) -> Result<Tensor> {
        let ((tokens, depth), (outputs, _)) = (input.size2()?, matrix.size2()?);
        let sums = Tensor::f_empty([tokens, outputs], (input.f_kind()?, input.device()))?;
        let grid = [tokens as usize / TILE_TOKENS, (outputs as usize).div_ceil(TILE_OUTPUTS), 1];
        let [input, matrix, result] = [input, matrix, &sums].map(Address::of);
        own.launch(
            self.stream,
            grid,
            128,
            &[&input, &matrix, &result, &(outputs as i32), &(depth as i32)],
        )?;
        Ok(sums)
    }
}
