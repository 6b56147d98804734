//! Collectives between cards, queued on the rank's own stream.

use std::sync::Arc;

use tch::Tensor;

use super::Lifeline;
use super::group::Transport;
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::nccl::Communicator;

pub struct Nccl {
    communicator: Arc<Communicator>,
    stream: Stream,
}

impl Nccl {
    pub fn join(
        id: &[u8],
        rank: usize,
        world_size: usize,
        stream: Stream,
        lifeline: &Lifeline,
    ) -> Result<Self> {
        let communicator = Arc::new(Communicator::join(id, rank, world_size)?);
        lifeline.attach(&communicator)?;
        Ok(Self { communicator, stream })
    }
}

impl Transport for Nccl {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.communicator.all_reduce(tensor, self.stream)
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.communicator.all_gather(part, whole, self.stream)
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.communicator.send(tensor, peer, self.stream)
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.communicator.receive(tensor, peer, self.stream)
    }
}
