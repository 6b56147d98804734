//! Collectives between cards, queued on the rank's own stream.

use std::sync::Arc;

use tch::Tensor;

use super::AbortHandle;
use super::transport::Transport;
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::nccl::Communicator;

pub struct Nccl {
    communicator: Arc<Communicator>,
    world_size: usize,
    stream: Stream,
}

impl Nccl {
    pub fn join(
        id: &[u8],
        rank: usize,
        world_size: usize,
        stream: Stream,
        lifeline: &AbortHandle,
    ) -> Result<Self> {
        let communicator = Arc::new(Communicator::join(id, rank, world_size)?);
        lifeline.attach(&communicator)?;
        Ok(Self { communicator, world_size, stream })
    }
}

impl Transport for Nccl {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.communicator.all_reduce(tensor, self.stream)
    }

    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.communicator.reduce(tensor, root, self.stream)
    }

    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.communicator.broadcast(tensor, root, self.stream)
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.communicator.all_gather(part, whole, self.stream)
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        self.communicator.reduce_scatter(whole, part, self.stream)
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        let pieces = |whole: &Tensor| whole.f_view([self.world_size as i64, -1])?.f_unbind(0);
        let pairs = pieces(outgoing)?.into_iter().zip(pieces(incoming)?);
        self.communicator.together(|| {
            pairs.enumerate().try_for_each(|(peer, (outgoing, mut incoming))| {
                self.send(&outgoing, peer)?;
                self.receive(&mut incoming, peer)
            })
        })
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.communicator.send(tensor, peer, self.stream)
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.communicator.receive(tensor, peer, self.stream)
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        self.communicator.together(|| {
            self.send(send.0, send.1)?;
            self.receive(receive.0, receive.1)
        })
    }
}
