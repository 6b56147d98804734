//! Collectives between cards, queued on the rank's own stream.

use std::sync::Arc;

use crynux_protocol::message::JoinRequest;
use tch::Tensor;

use super::AbortHandle;
use super::bench::BenchCollectives;
use super::link::Link;
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::nccl::Communicator;

pub struct Nccl {
    pub(super) communicator: Arc<Communicator>,
    pub(super) world_size: usize,
    pub(super) stream: Stream,
}

impl Nccl {
    pub fn join(request: &JoinRequest, stream: Stream, abort_handle: &AbortHandle) -> Result<Self> {
        let JoinRequest { rank, world_size, ref id, .. } = *request;
        let communicator = Arc::new(Communicator::start(&id.nccl, rank, world_size)?);
        abort_handle.attach(&communicator)?;
        communicator.wait()?;
        Ok(Self { communicator, world_size, stream })
    }
}

impl Link for Nccl {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.communicator.all_reduce(tensor, self.stream)
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.communicator.all_gather(part, whole, self.stream)
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.communicator.transfer(&[(tensor, peer)], &[], self.stream)
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.communicator.transfer(&[], &[(tensor, peer)], self.stream)
    }

    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        Some(self)
    }
}
