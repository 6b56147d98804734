//! Collectives between CPU ranks, a chunk at a time. Sums run in rank order, so that every rank
//! rounds alike.

use crynux_protocol::progress::CollectiveKind::{self, AllGather, AllReduce};
use tch::Tensor;

use super::bench::BenchCollectives;
use super::link::Link;
use super::mailboxes::Mailboxes;
use crate::error::Result;
use crate::sys::host_memory::{byte_size, bytes, bytes_mut};
use crate::sys::segment::CHUNK_BYTES;

pub struct SharedMemory(pub Mailboxes);

pub(super) fn label(kind: CollectiveKind, tensor: &Tensor) -> u64 {
    kind.label(byte_size(tensor) as u64)
}

/// Splits the last dimension into views of one chunk each.
pub(super) fn chunks(tensor: &Tensor) -> Result<Vec<Tensor>> {
    Ok(tensor.f_split((CHUNK_BYTES / tensor.kind().elt_size_in_bytes()) as i64, -1)?)
}

impl SharedMemory {
    /// Sets `sum` to the sum of one term per rank. `fill` writes each term into its rank's row.
    pub(super) fn sum_in_rank_order(
        &self,
        sum: &mut Tensor,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let shape = [self.0.world_size as i64, sum.numel() as i64];
        let mut terms = Tensor::f_empty(shape, (sum.kind(), sum.device()))?;
        fill(bytes_mut(&mut terms))?;
        sum.f_copy_(&terms.f_get(0)?)?;
        for peer in 1..shape[0] {
            let _ = sum.f_add_(&terms.f_get(peer)?)?;
        }
        Ok(())
    }
}

impl Link for SharedMemory {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        let label = label(AllReduce, tensor);
        for mut sum in chunks(&tensor.f_view([-1])?)? {
            let own = sum.shallow_clone();
            self.sum_in_rank_order(&mut sum, |terms| self.0.gather(label, bytes(&own), terms))?;
        }
        Ok(())
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.0.gather(label(AllGather, part), bytes(part), bytes_mut(whole))
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        let label = label(CollectiveKind::Send, tensor);
        bytes(tensor).chunks(CHUNK_BYTES).try_for_each(|chunk| self.0.send(label, chunk, peer))
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        let label = label(CollectiveKind::Send, tensor);
        let mut chunks = bytes_mut(tensor).chunks_mut(CHUNK_BYTES);
        chunks.try_for_each(|chunk| self.0.receive(label, chunk, peer))
    }

    fn bench_collectives(&self) -> Option<&dyn BenchCollectives> {
        Some(self)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::Arc;

    use tch::{Device, Kind};

    use super::*;
    use crate::collective::AbortHandle;

    impl SharedMemory {
        pub fn rank(&self) -> usize {
            self.0.rank
        }
    }

    /// Runs `body` on one thread per rank, and returns their results.
    pub fn on_ranks<T: Send>(world_size: usize, body: impl Fn(SharedMemory) -> T + Sync) -> Vec<T> {
        let file = Mailboxes::create().unwrap();
        let join = |rank| {
            SharedMemory(
                Mailboxes::open(&file.id, rank, world_size, false, Arc::default()).unwrap(),
            )
        };
        std::thread::scope(|scope| {
            let (join, body) = (&join, &body);
            let ranks: Vec<_> =
                (0..world_size).map(|rank| scope.spawn(move || body(join(rank)))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    fn values(rank: usize, size: i64) -> Tensor {
        (Tensor::arange(size, (Kind::Float, Device::Cpu)) + rank as f64).sin()
    }

    const SIZES: [i64; 4] = [1, 37, CHUNK_BYTES as i64 / 4, CHUNK_BYTES as i64 + 3];

    #[test]
    fn sums_run_in_rank_order_and_gathers_stack() {
        for world_size in [2, 3, 5] {
            on_ranks(world_size, |link| {
                for size in SIZES {
                    let all: Vec<_> = (0..world_size).map(|rank| values(rank, size)).collect();
                    let mut sum = values(link.rank(), size);
                    link.all_reduce(&mut sum).unwrap();
                    assert!(
                        sum.equal(&all[1..].iter().fold(all[0].copy(), |sum, next| sum + next))
                    );

                    let mut whole = Tensor::stack(&all, 0).zeros_like();
                    link.all_gather(&all[link.rank()], &mut whole).unwrap();
                    assert!(whole.equal(&Tensor::stack(&all, 0)));
                }
            });
        }
    }

    #[test]
    fn a_chain_hands_tensors_forward() {
        on_ranks(3, |link| {
            for size in SIZES {
                let mut tensor = values(link.rank(), size);
                if link.rank() > 0 {
                    link.receive(&mut tensor, link.rank() - 1).unwrap();
                }
                if link.rank() < 2 {
                    link.send(&tensor, link.rank() + 1).unwrap();
                }
                assert!(tensor.equal(&values(0, size)));
            }
        });
    }

    #[test]
    fn ranks_out_of_step_fail_and_do_not_mix_their_data() {
        let outcomes = on_ranks(2, |link| link.all_reduce(&mut values(0, 4 + link.rank() as i64)));
        for outcome in outcomes {
            assert!(outcome.unwrap_err().to_string().contains("is in another collective"));
        }
    }

    #[test]
    fn aborting_frees_a_rank_whose_peer_never_comes() {
        let file = Mailboxes::create().unwrap();
        let abort_handle = Arc::<AbortHandle>::default();
        let link =
            SharedMemory(Mailboxes::open(&file.id, 0, 2, false, abort_handle.clone()).unwrap());
        let waiting = std::thread::spawn(move || link.all_reduce(&mut values(0, 4)));
        abort_handle.abort();
        assert!(waiting.join().unwrap().is_err());
    }
}
