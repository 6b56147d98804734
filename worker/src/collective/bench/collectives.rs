//! The collectives that no model uses, which `bench collectives` measures beside the others.

use tch::Tensor;

use crate::collective::link::{Link, SingleRank, copy};
use crate::error::Result;

/// The conventions are those of [`Link`].
pub trait BenchCollectives: Link {
    /// Replaces `root`'s tensor by the sum over all ranks. The others keep theirs.
    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()>;
    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()>;
    /// Fills `part` with the sum of every rank's piece for this one.
    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()>;
    /// Sends each rank its piece of `outgoing`, and fills each piece of `incoming` from its rank.
    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()>;
    /// Sends and receives at once, so that a ring of ranks cannot deadlock.
    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()>;
}

impl BenchCollectives for SingleRank {
    fn reduce(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn broadcast(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        copy(whole, part)
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        copy(outgoing, incoming)
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        copy(send.0, receive.0)
    }
}
