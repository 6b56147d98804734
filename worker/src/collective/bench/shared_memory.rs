//! The benchmark's collectives between CPU ranks.

use crynux_protocol::progress::CollectiveKind::{
    AllToAll, Broadcast, Reduce, ReduceScatter, SendReceive,
};
use tch::Tensor;

use super::BenchCollectives;
use crate::collective::mailboxes::Mailboxes;
use crate::collective::shared_memory::{SharedMemory, chunks, label};
use crate::error::Result;
use crate::sys::host_memory::{byte_size, bytes, bytes_mut};
use crate::sys::segment::CHUNK_BYTES;

impl SharedMemory {
    /// Every other rank, starting with the next, so that no rank is everyone's first.
    fn peers(&self) -> impl Iterator<Item = usize> {
        let Mailboxes { rank, world_size, .. } = self.0;
        (1..world_size).map(move |offset| (rank + offset) % world_size)
    }

    /// Fills each of `rows` with its rank's chunk, which is `own` for this rank.
    fn receive_rows<'a>(
        &self,
        label: u64,
        own: &[u8],
        rows: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        for (peer, row) in rows.enumerate() {
            match peer == self.0.rank {
                true => row.copy_from_slice(own),
                false => self.0.receive(label, row, peer)?,
            }
        }
        Ok(())
    }

    /// Sends each peer one chunk of its piece of `whole`, and returns this rank's own chunk.
    fn scatter_chunk<'a>(&self, label: u64, whole: &'a [u8], index: usize) -> Result<&'a [u8]> {
        let piece = whole.len() / self.0.world_size;
        let (start, end) = (index * CHUNK_BYTES, piece.min((index + 1) * CHUNK_BYTES));
        let chunk = |rank: usize| &whole[rank * piece..][start..end];
        self.peers().try_for_each(|peer| self.0.send(label, chunk(peer), peer))?;
        Ok(chunk(self.0.rank))
    }
}

impl BenchCollectives for SharedMemory {
    fn reduce(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        let label = label(Reduce, tensor);
        for mut sum in chunks(&tensor.f_view([-1])?)? {
            let own = sum.shallow_clone();
            let size = byte_size(&own);
            match self.0.rank == root {
                true => self.sum_in_rank_order(&mut sum, |terms| {
                    self.receive_rows(label, bytes(&own), terms.chunks_mut(size))
                })?,
                false => self.0.send(label, bytes(&own), root)?,
            }
        }
        Ok(())
    }

    fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        let label = label(Broadcast, tensor);
        bytes_mut(tensor).chunks_mut(CHUNK_BYTES).try_for_each(|chunk| match self.0.rank == root {
            true => self.peers().try_for_each(|peer| self.0.send(label, chunk, peer)),
            false => self.0.receive(label, chunk, root),
        })
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        let label = label(ReduceScatter, whole);
        for (index, mut sum) in chunks(&part.f_view([-1])?)?.into_iter().enumerate() {
            let own = self.scatter_chunk(label, bytes(whole), index)?;
            self.sum_in_rank_order(&mut sum, |terms| {
                self.receive_rows(label, own, terms.chunks_mut(own.len()))
            })?;
        }
        Ok(())
    }

    fn all_to_all(&self, outgoing: &Tensor, incoming: &mut Tensor) -> Result<()> {
        let (label, piece) = (label(AllToAll, outgoing), byte_size(outgoing) / self.0.world_size);
        for index in 0..piece.div_ceil(CHUNK_BYTES) {
            let own = self.scatter_chunk(label, bytes(outgoing), index)?;
            let pieces = bytes_mut(incoming).chunks_mut(piece);
            let rows = pieces.map(|piece| &mut piece[index * CHUNK_BYTES..][..own.len()]);
            self.receive_rows(label, own, rows)?;
        }
        Ok(())
    }

    fn send_receive(&self, send: (&Tensor, usize), receive: (&mut Tensor, usize)) -> Result<()> {
        let ((outgoing, to), (incoming, from)) = (send, receive);
        let labels = [outgoing, incoming].map(|tensor| label(SendReceive, tensor));
        let mut outgoing = bytes(outgoing).chunks(CHUNK_BYTES);
        for chunk in bytes_mut(incoming).chunks_mut(CHUNK_BYTES) {
            outgoing.next().map_or(Ok(()), |chunk| self.0.send(labels[0], chunk, to))?;
            self.0.receive(labels[1], chunk, from)?;
        }
        outgoing.try_for_each(|chunk| self.0.send(labels[0], chunk, to))
    }
}
