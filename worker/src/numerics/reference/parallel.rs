//! A layer's matmuls, and the collectives that complete them under tensor parallel.

use tch::Tensor;

use super::side_streams::{Fork, SideStreams};
use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};
use crate::nn::Linear;

/// Inputs and results are `[tokens, width]`.
pub struct ParallelMatmul<'a> {
    pub stage: &'a Stage,
    pub group: &'a Group,
    /// Present only in a capture, where a fork costs the host nothing.
    pub side_streams: Option<&'a SideStreams>,
}

impl ParallelMatmul<'_> {
    pub fn each<const N: usize>(
        &self,
        input: &Tensor,
        matrices: [&Linear; N],
    ) -> Result<[Tensor; N]> {
        into_array(match self.side_streams {
            Some(side_streams) => side_streams.project(input, matrices)?,
            None => {
                matrices.into_iter().map(|matrix| matrix.forward(input)).collect::<Result<_>>()?
            }
        })
    }

    /// Runs both closures, on two streams where it can. Shards cannot, since their collectives keep
    /// one order.
    pub fn both<A, B>(
        &self,
        fork: Fork,
        first: impl FnOnce() -> Result<A>,
        second: impl FnOnce() -> Result<B>,
    ) -> Result<(A, B)> {
        match self.side_streams.filter(|_| !self.stage.sharded) {
            Some(side_streams) => side_streams.fork(fork, first, second),
            None => Ok((first()?, second()?)),
        }
    }

    /// A matmul whose outputs are spread over the ranks, if the layer is.
    pub fn column_parallel(&self, input: &Tensor, matrix: &Linear) -> Result<Tensor> {
        let part = matrix.forward(input)?;
        if self.stage.sharded { self.gather(&part) } else { Ok(part) }
    }

    /// Every rank's columns, side by side.
    pub fn gather(&self, part: &Tensor) -> Result<Tensor> {
        Ok(self.group.all_gather(part)?.f_transpose(0, 1)?.f_flatten(1, 2)?)
    }

    /// A matmul whose inputs are spread over the ranks, if the layer is. Of an input that was
    /// gathered, the rank takes its own block.
    pub fn row_parallel(&self, input: &Tensor, matrix: &Linear) -> Result<Tensor> {
        let matrix = match matrix {
            Linear::Float(shard) if self.stage.sharded => shard,
            // A quantised model is never sharded.
            whole => return whole.forward(input),
        };
        let own = matrix.weight.size2()?.0;
        let sum = self.sum(if input.size2()?.1 == own {
            input.f_mm(&matrix.weight)?
        } else {
            let first = own * self.stage.shard.block.index as i64;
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

pub fn into_array<const N: usize>(tensors: Vec<Tensor>) -> Result<[Tensor; N]> {
    tensors.try_into().map_err(|_| Error::fault(format!("expected {N} tensors")))
}
