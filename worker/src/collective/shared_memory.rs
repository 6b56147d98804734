//! Collectives between CPU ranks, a letter at a time. Sums run in rank order, so that every rank
//! rounds alike.

use crynux_protocol::progress::CollectiveKind::{
    self, AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter, SendReceive,
};
use tch::Tensor;

use super::mailboxes::Mailboxes;
use super::transport::Transport;
use crate::error::Result;
use crate::sys::host_memory::{byte_size, bytes, bytes_mut};
use crate::sys::segment::LETTER_BYTES;

pub struct SharedMemory(pub Mailboxes);

fn label(kind: CollectiveKind, tensor: &Tensor) -> u64 {
    kind.label(byte_size(tensor) as u64)
}

/// Views of the last dimension, of a letter each.
fn letters(tensor: &Tensor) -> Result<Vec<Tensor>> {
    Ok(tensor.f_split((LETTER_BYTES / tensor.kind().elt_size_in_bytes()) as i64, -1)?)
}

impl SharedMemory {
    /// Every other rank, starting with the next, so that no rank is everyone's first.
    fn peers(&self) -> impl Iterator<Item = usize> {
        let Mailboxes { rank, world_size, .. } = self.0;
        (1..world_size).map(move |offset| (rank + offset) % world_size)
    }

    /// Sets `sum` to that of a term from each rank, which `fill` puts into the row of that rank.
    fn add_up(&self, sum: &mut Tensor, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let shape = [self.0.world_size as i64, sum.numel() as i64];
        let mut terms = Tensor::f_empty(shape, (sum.kind(), sum.device()))?;
        fill(bytes_mut(&mut terms))?;
        sum.f_copy_(&terms.f_get(0)?)?;
        for peer in 1..shape[0] {
            let _ = sum.f_add_(&terms.f_get(peer)?)?;
        }
        Ok(())
    }

    /// Fills each of `rows` with its rank's letter, which is `own` for this rank.
    fn take_rows<'a>(
        &self,
        label: u64,
        own: &[u8],
        rows: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        for (peer, row) in rows.enumerate() {
            match peer == self.0.rank {
                true => row.copy_from_slice(own),
                false => self.0.take(label, row, peer)?,
            }
        }
        Ok(())
    }

    /// Sends each peer one letter of its piece of `whole`, and returns that of this rank's.
    fn deal<'a>(&self, label: u64, whole: &'a [u8], index: usize) -> Result<&'a [u8]> {
        let piece = whole.len() / self.0.world_size;
        let (start, end) = (index * LETTER_BYTES, piece.min((index + 1) * LETTER_BYTES));
        let letter = |rank: usize| &whole[rank * piece..][start..end];
        self.peers().try_for_each(|peer| self.0.put(label, letter(peer), peer))?;
        Ok(letter(self.0.rank))
    }
}

impl Transport for SharedMemory {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        let label = label(AllReduce, tensor);
        for mut sum in letters(&tensor.f_view([-1])?)? {
            let own = sum.shallow_clone();
            self.add_up(&mut sum, |terms| self.0.gather(label, bytes(&own), terms))?;
        }
        Ok(())
    }

    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        let label = label(Reduce, tensor);
        for mut sum in letters(&tensor.f_view([-1])?)? {
            let own = sum.shallow_clone();
            let size = byte_size(&own);
            match self.0.rank == root {
                true => self.add_up(&mut sum, |terms| {
                    self.take_rows(label, bytes(&own), terms.chunks_mut(size))
                })?,
                false => self.0.put(label, bytes(&own), root)?,
            }
        }
        Ok(())
    }

    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        let label = label(Broadcast, tensor);
        bytes_mut(tensor).chunks_mut(LETTER_BYTES).try_for_each(|letter| {
            match self.0.rank == root {
                true => self.peers().try_for_each(|peer| self.0.put(label, letter, peer)),
                false => self.0.take(label, letter, root),
            }
        })
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.0.gather(label(AllGather, part), bytes(part), bytes_mut(whole))
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        let label = label(ReduceScatter, whole);
        for (index, mut sum) in letters(&part.f_view([-1])?)?.into_iter().enumerate() {
            let own = self.deal(label, bytes(whole), index)?;
            self.add_up(&mut sum, |terms| self.take_rows(label, own, terms.chunks_mut(own.len())))?;
        }
        Ok(())
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        let (label, piece) = (label(AllToAll, outgoing), byte_size(outgoing) / self.0.world_size);
        for index in 0..piece.div_ceil(LETTER_BYTES) {
            let own = self.deal(label, bytes(outgoing), index)?;
            let pieces = bytes_mut(incoming).chunks_mut(piece);
            let rows = pieces.map(|piece| &mut piece[index * LETTER_BYTES..][..own.len()]);
            self.take_rows(label, own, rows)?;
        }
        Ok(())
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        let label = label(CollectiveKind::Send, tensor);
        bytes(tensor).chunks(LETTER_BYTES).try_for_each(|letter| self.0.put(label, letter, peer))
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        let label = label(CollectiveKind::Send, tensor);
        let mut letters = bytes_mut(tensor).chunks_mut(LETTER_BYTES);
        letters.try_for_each(|letter| self.0.take(label, letter, peer))
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        let ((outgoing, to), (incoming, from)) = (send, receive);
        let labels = [outgoing, incoming].map(|tensor| label(SendReceive, tensor));
        let mut outgoing = bytes(outgoing).chunks(LETTER_BYTES);
        for letter in bytes_mut(incoming).chunks_mut(LETTER_BYTES) {
            outgoing.next().map_or(Ok(()), |letter| self.0.put(labels[0], letter, to))?;
            self.0.take(labels[1], letter, from)?;
        }
        outgoing.try_for_each(|letter| self.0.put(labels[0], letter, to))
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

    /// Runs `body` on a thread a rank, and returns what each gave.
    pub fn on_ranks<T: Send>(world_size: usize, body: impl Fn(SharedMemory) -> T + Sync) -> Vec<T> {
        let (id, _file) = Mailboxes::create().unwrap();
        let join = |rank| {
            SharedMemory(Mailboxes::open(&id, rank, world_size, false, Arc::default()).unwrap())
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

    const SIZES: [i64; 4] = [1, 37, LETTER_BYTES as i64 / 4, LETTER_BYTES as i64 + 3];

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
    fn cutting_the_lifeline_frees_a_rank_whose_peer_never_comes() {
        let (id, _file) = Mailboxes::create().unwrap();
        let lifeline = Arc::<AbortHandle>::default();
        let link = SharedMemory(Mailboxes::open(&id, 0, 2, false, lifeline.clone()).unwrap());
        let waiting = std::thread::spawn(move || link.all_reduce(&mut values(0, 4)));
        lifeline.cut();
        assert!(waiting.join().unwrap().is_err());
    }
}
