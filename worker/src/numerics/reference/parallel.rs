//! A layer's products, and the collectives that complete them under tensor parallel.

use tch::Tensor;

use super::side_streams::{Branches, Fork};
use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};
use crate::nn::{Affine, project};

/// Inputs and results are `[tokens, width]`.
pub struct Products<'a> {
    pub stage: &'a Stage,
    pub group: &'a Group,
    /// Only in a capture, where a fork costs the host nothing.
    pub branches: Option<&'a Branches>,
}

impl Products<'_> {
    pub fn each<const N: usize>(
        &self,
        input: &Tensor,
        matrices: [&Affine; N],
    ) -> Result<[Tensor; N]> {
        exactly(match self.branches {
            Some(branches) => branches.project(input, matrices)?,
            None => {
                matrices.into_iter().map(|matrix| project(input, matrix)).collect::<Result<_>>()?
            }
        })
    }

    /// Runs both, at once where it can. Shards cannot, since their collectives keep one order.
    pub fn both<A, B>(
        &self,
        fork: Fork,
        first: impl FnOnce() -> Result<A>,
        second: impl FnOnce() -> Result<B>,
    ) -> Result<(A, B)> {
        match self.branches.filter(|_| !self.stage.sharded) {
            Some(branches) => branches.fork(fork, first, second),
            None => Ok((first()?, second()?)),
        }
    }

    /// A product whose outputs are spread over the ranks, if the layer is.
    pub fn gathered(&self, input: &Tensor, matrix: &Affine) -> Result<Tensor> {
        let part = project(input, matrix)?;
        if self.stage.sharded { self.gather(&part) } else { Ok(part) }
    }

    /// Every rank's columns, side by side.
    pub fn gather(&self, part: &Tensor) -> Result<Tensor> {
        Ok(self.group.all_gather(part)?.f_transpose(0, 1)?.f_flatten(1, 2)?)
    }

    /// A product whose inputs are spread over the ranks, if the layer is. Of an input that was
    /// gathered, the rank takes its own block.
    pub fn summed(&self, input: &Tensor, matrix: &Affine) -> Result<Tensor> {
        if !self.stage.sharded {
            return project(input, matrix);
        }
        let own = matrix.weight.size2()?.0;
        let sum = self.sum(if input.size2()?.1 == own {
            input.f_mm(&matrix.weight)?
        } else {
            let first = own * self.stage.share.block.index as i64;
            input.f_narrow(1, first, own)?.f_contiguous()?.f_mm(&matrix.weight)?
        })?;
        Ok(match &matrix.bias {
            Some(bias) => sum.f_add(bias)?,
            None => sum,
        })
    }

    /// Adds the other ranks' parts, if there are any.
    pub fn sum(&self, mut part: Tensor) -> Result<Tensor> {
        if self.stage.sharded {
            self.group.all_reduce(&mut part)?;
        }
        Ok(part)
    }
}

pub fn exactly<const N: usize>(tensors: Vec<Tensor>) -> Result<[Tensor; N]> {
    tensors.try_into().map_err(|_| Error::fault(format!("expected {N} tensors")))
}
