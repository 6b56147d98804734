//! The collectives that models use, which every transport implements.

use tch::Tensor;

use super::bench::BenchCollectives;
use crate::error::{Error, Result};

/// A way to move contiguous tensors between ranks. On a card each call only queues its work.
/// A `whole` is one equal piece for each rank, in rank order.
pub trait Transport {
    /// Replaces `tensor` by the sum over all ranks, with the same bits on each.
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()>;
    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()>;
    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()>;
    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()>;

    /// The collectives that only `bench collectives` runs. A transport need not have them.
    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        None
    }
}

/// The transport of a group of one rank.
pub struct SingleRank;

pub(super) fn copy(from: &Tensor, to: &mut Tensor) -> Result<()> {
    Ok(to.f_copy_(&from.f_view_as(to)?)?)
}

impl Transport for SingleRank {
    fn all_reduce(&self, _: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        copy(part, whole)
    }

    fn send(&self, _: &Tensor, _: usize) -> Result<()> {
        Err(Error::fault("a send in a group of one"))
    }

    fn receive(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Err(Error::fault("a receive in a group of one"))
    }

    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        Some(self)
    }
}
