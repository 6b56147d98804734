//! The benchmark's collectives between cards, by NCCL's own calls.

use tch::Tensor;

use super::BenchCollectives;
use crate::collective::nccl::Nccl;
use crate::collective::transport::Transport;
use crate::error::Result;

impl BenchCollectives for Nccl {
    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.communicator.reduce(tensor, root, self.stream)
    }

    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.communicator.broadcast(tensor, root, self.stream)
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        self.communicator.reduce_scatter(whole, part, self.stream)
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        let pieces = |whole: &Tensor| whole.f_view([self.world_size as i64, -1])?.f_unbind(0);
        let pairs = pieces(outgoing)?.into_iter().zip(pieces(incoming)?);
        self.communicator.grouped(|| {
            pairs.enumerate().try_for_each(|(peer, (outgoing, mut incoming))| {
                self.send(&outgoing, peer)?;
                self.receive(&mut incoming, peer)
            })
        })
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        self.communicator.grouped(|| {
            self.send(send.0, send.1)?;
            self.receive(receive.0, receive.1)
        })
    }
}
