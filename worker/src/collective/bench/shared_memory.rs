//! The benchmark's collectives between CPU ranks.

use crynux_protocol::progress::CollectiveKind::{
    AllToAll, Broadcast, Reduce, ReduceScatter, SendReceive,
};
use tch::Tensor;

use super::BenchCollectives;
use crate::collective::mailboxes::Mailboxes;
use crate::collective::shared_memory::{SharedMemory, label, letters};
use crate::error::Result;
use crate::sys::host_memory::{byte_size, bytes, bytes_mut};
use crate::sys::segment::LETTER_BYTES;

impl SharedMemory {
    /// Every other rank, starting with the next, so that no rank is everyone's first.
    fn peers(&self) -> impl Iterator<Item = usize> {
        let Mailboxes { rank, world_size, .. } = self.0;
        (1..world_size).map(move |offset| (rank + offset) % world_size)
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

impl BenchCollectives for SharedMemory {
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
