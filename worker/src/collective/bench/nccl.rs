//! The benchmark's collectives between cards, by NCCL's own calls.

use tch::Tensor;

use super::BenchCollectives;
use crate::collective::nccl::Nccl;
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
        let pieces = [pieces(outgoing)?, pieces(incoming)?];
        let [sends, receives] = pieces.each_ref().map(|it| Vec::from_iter(it.iter().zip(0..)));
        self.communicator.transfer(&sends, &receives, self.stream)
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        self.communicator.transfer(&[send], &[(receive.0, receive.1)], self.stream)
    }
}
