//! The collectives that models use, which every transport implements.

use tch::Tensor;

use super::bench::BenchCollectives;
use super::columns::Columns;
use super::exchange::Put;
use crate::error::{Error, Result};
use crate::kernels::Prefetch;

/// One rank's end of a transport, which moves contiguous tensors. On a card each call only queues
/// its work. A `whole` is one equal piece for each rank, in rank order.
pub trait Link {
    /// Replaces `tensor` by the sum over all ranks, with the same bits on each.
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()>;
    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()>;
    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()>;
    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()>;

    /// Joins the ranks' `[rows, widest]` parts into `[rows, total]`. While it waits for them, it may
    /// ask for the weights that are needed next.
    fn all_gather_columns(&self, part: &Tensor, columns: &Columns, _: Prefetch) -> Result<Tensor> {
        let shape = [vec![columns.ranks() as i64], part.size()].concat();
        let mut parts = Tensor::f_empty(shape, (part.kind(), part.device()))?;
        self.all_gather(part, &mut parts)?;
        columns.join(&parts)
    }

    /// Whether [`Self::start_all_gather`] runs beside the work that is queued after it.
    fn overlaps(&self) -> bool {
        false
    }

    /// An all-gather of columns into `whole`. Both tensors must be kept, and `whole` not read, until
    /// [`Self::finish_all_gathers`].
    fn start_all_gather(&self, part: &Tensor, columns: &Columns, whole: &mut Tensor) -> Result<()> {
        copy(&self.all_gather_columns(part, columns, Prefetch::default())?, whole)
    }

    fn finish_all_gathers(&self) -> Result<()> {
        Ok(())
    }

    /// Lets the kernel that fills `part`, whose rows have so many columns of their own, send it. If
    /// this gives `Some`, the kernel must, and the next collective must gather that part.
    fn put(&self, _part: &Tensor, _columns: usize) -> Option<Put> {
        None
    }

    /// Queues what the host has kept back, so that a graph may start or end here.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// The collectives that only `bench collectives` runs. A transport need not have them.
    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        None
    }
}

/// The link of a group of one rank.
pub struct SingleRank;

pub(super) fn copy(from: &Tensor, to: &mut Tensor) -> Result<()> {
    Ok(to.f_copy_(&from.f_view_as(to)?)?)
}

impl Link for SingleRank {
    fn all_reduce(&self, _: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        copy(part, whole)
    }

    /// For a shard that is timed alone on the CPU. Its own part stands in for its peers'.
    fn all_gather_columns(&self, part: &Tensor, columns: &Columns, _: Prefetch) -> Result<Tensor> {
        columns.join(&part.f_expand([columns.ranks() as i64, -1, -1], false)?)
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
