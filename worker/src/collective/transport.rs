//! The collectives that every kind of link offers.

use tch::Tensor;

use crate::error::{Error, Result};

/// A way to move contiguous tensors between ranks. On a card each call only queues its work.
/// A `whole` is one equal piece for each rank, in rank order.
pub trait Transport {
    /// Replaces `tensor` by the sum over all ranks, with the same bits on each.
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()>;
    /// The same for `root` alone. The others keep what they have.
    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()>;
    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()>;
    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()>;
    /// Fills `part` with the sum of every rank's piece for this one.
    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()>;
    /// Sends each rank its piece of `outgoing`, and fills each piece of `incoming` from its rank.
    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()>;
    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()>;
    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()>;
    /// Both at once, so that a ring of ranks cannot deadlock.
    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()>;
}

/// A group of one.
pub struct Alone;

fn copy(from: &Tensor, to: &mut Tensor) -> Result<()> {
    Ok(to.f_copy_(&from.f_view_as(to)?)?)
}

impl Transport for Alone {
    fn all_reduce(&self, _: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn reduce(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn broadcast(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        copy(part, whole)
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        copy(whole, part)
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        copy(outgoing, incoming)
    }

    fn send(&self, _: &Tensor, _: usize) -> Result<()> {
        Err(Error::fault("a send in a group of one"))
    }

    fn receive(&self, _: &mut Tensor, _: usize) -> Result<()> {
        Err(Error::fault("a receive in a group of one"))
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        copy(send.0, receive.0)
    }
}
