//! A transport for tests, which flips one bit at a given byte of whatever arrives.

use tch::Tensor;

use super::bench::BenchCollectives;
use super::link::Link;
use super::shared_memory::SharedMemory;
use crate::error::Result;
use crate::sys::host_memory::bytes_mut;

pub struct Faulty(pub SharedMemory, pub usize);

impl Faulty {
    fn corrupt(&self, tensor: &mut Tensor) {
        if let Some(byte) = bytes_mut(tensor).get_mut(self.1) {
            *byte ^= 1;
        }
    }
}

impl Link for Faulty {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.0.all_reduce(tensor).map(|()| self.corrupt(tensor))
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.0.all_gather(part, whole).map(|()| self.corrupt(whole))
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.0.send(tensor, peer)
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.0.receive(tensor, peer).map(|()| self.corrupt(tensor))
    }

    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        Some(self)
    }
}

impl BenchCollectives for Faulty {
    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.0.reduce(tensor, root).map(|()| self.corrupt(tensor))
    }

    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        self.0.broadcast(tensor, root).map(|()| self.corrupt(tensor))
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        self.0.reduce_scatter(whole, part).map(|()| self.corrupt(part))
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        self.0.all_to_all(outgoing, incoming).map(|()| self.corrupt(incoming))
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        self.0.send_receive(send, (receive.0, receive.1)).map(|()| self.corrupt(receive.0))
    }
}
