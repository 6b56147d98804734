//! Collectives between cards, queued on the rank's own stream.

use std::sync::Arc;

use tch::Tensor;

use super::AbortHandle;
use super::bench::BenchCollectives;
use super::transport::Transport;
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::nccl::Communicator;

pub struct Nccl {
    pub(super) communicator: Arc<Communicator>,
    pub(super) world_size: usize,
    pub(super) stream: Stream,
}

impl Nccl {
    pub fn join(
        id: &[u8],
        rank: usize,
        world_size: usize,
        stream: Stream,
        abort_handle: &AbortHandle,
    ) -> Result<Self> {
        let communicator = Arc::new(Communicator::join(id, rank, world_size)?);
        abort_handle.attach(&communicator)?;
        Ok(Self { communicator, world_size, stream })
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

    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        Some(self)
    }
}
