//! Copies a rank's shards to its device.
//!
//! A file is read one block at a time, so host memory stays small whatever the model's size.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;

use crynux_protocol::description::{DType, Part, TensorId, TensorSpec};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::Shard;
use crynux_protocol::progress::ProgressRecord;
use crynux_protocol::weights::{Checkpoint, Weights};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tch::{Kind, Tensor};

use super::file_slice::FileSlice;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::sys::host_memory::bytes_mut;

/// How much of a file is read at once. Pinning larger blocks costs more time than they save.
const BLOCK_BYTES: usize = 32 << 20;
/// One thread copies from the page cache much more slowly than a card can take the bytes.
const MAX_READERS: usize = 16;

/// Some rows of a stacked matrix: the outputs of one of the rank's shards.
#[derive(Clone)]
pub struct Rows {
    pub id: TensorId,
    /// Counted from the shard's first output. `None` is all of them.
    pub outputs: Option<Range<usize>>,
}

impl Rows {
    pub fn all(id: TensorId) -> Self {
        Self { id, outputs: None }
    }
}

/// Hands out each of a rank's shards once, in the plan's dtype.
pub struct Loader<'a> {
    device: Device,
    kind: Kind,
    weights: &'a Weights,
    shards: BTreeMap<TensorId, Shard>,
    progress: &'a ProgressRecord,
    /// Kept for the whole load, since a block takes only about a millisecond.
    readers: ThreadPool,
    loaded_bytes: u64,
}

impl<'a> Loader<'a> {
    pub fn new(
        device: Device,
        request: &'a LoadRequest,
        progress: &'a ProgressRecord,
    ) -> Result<Self> {
        let LoadRequest { description, plan, rank, .. } = request;
        let shards = plan.ranks[*rank].shards(description, plan.numerics);
        Self::of(device, request, plan.dtype, shards, progress)
    }

    /// For tensors that are not divided among ranks.
    pub fn of_whole<D>(
        device: Device,
        request: &'a LoadRequest<D>,
        dtype: DType,
        tensors: impl Iterator<Item = TensorSpec>,
        progress: &'a ProgressRecord,
    ) -> Result<Self> {
        let whole = |tensor: TensorSpec| Shard {
            rows: 0..tensor.shape[0],
            columns: 0..tensor.columns(),
            tensor,
        };
        Self::of(device, request, dtype, tensors.map(whole).collect(), progress)
    }

    fn of<D>(
        device: Device,
        LoadRequest { weights, plan, .. }: &'a LoadRequest<D>,
        dtype: DType,
        shards: Vec<Shard>,
        progress: &'a ProgressRecord,
    ) -> Result<Self> {
        let count = (Device::cores() / plan.world_size()).clamp(1, MAX_READERS);
        let readers = ThreadPoolBuilder::new().num_threads(count).build().map_err(|error| {
            Error::configuration(format!("cannot start {count} threads to read weights: {error}"))
        })?;
        Ok(Self {
            device,
            kind: kind_of(dtype),
            weights,
            shards: shards.into_iter().map(|shard| (shard.tensor.id, shard)).collect(),
            progress,
            readers,
            loaded_bytes: 0,
        })
    }

    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes
    }

    pub fn has(&self, id: TensorId) -> bool {
        self.shards.contains_key(&id)
    }

    pub fn weight(&mut self, layer: Option<usize>, part: Part) -> Result<Tensor> {
        self.take(TensorId::weight(layer, part))?
            .ok_or_else(|| Error::fault(format!("the plan lacks {part:?} of layer {layer:?}")))
    }

    /// `None` if the model or this rank has no such tensor.
    pub fn take(&mut self, id: TensorId) -> Result<Option<Tensor>> {
        let Some(shard) = self.hand_out(id) else { return Ok(None) };
        let matrix = self.empty(shard.rows.len(), shard.columns.len())?;
        self.fill(&shard, matrix.shallow_clone())?;
        let shape: Vec<_> = shard.tensor.shape.iter().map(|&size| size as i64).collect();
        Ok(Some(match shape.len() {
            1 => matrix.f_view([-1])?,
            2 => matrix,
            _ => matrix.f_view(&shape[..])?,
        }))
    }

    /// Shards of one width as one matrix, each below the one before, with no copy held twice.
    pub fn stacked(&mut self, ids: impl IntoIterator<Item = TensorId>) -> Result<Tensor> {
        self.stacked_rows(&Vec::from_iter(ids.into_iter().map(Rows::all)), false)
    }

    /// The same for parts of shards. They are stored as `[inputs, outputs]` if `is_transposed`.
    pub fn stacked_rows(&mut self, parts: &[Rows], is_transposed: bool) -> Result<Tensor> {
        let block = |Rows { id, outputs }: &Rows| {
            let shard = self.shards.get(id).cloned();
            let mut block = shard.ok_or_else(|| Error::fault(format!("the plan lacks {id:?}")))?;
            let own = if is_transposed { &mut block.columns } else { &mut block.rows };
            if let Some(outputs) = outputs {
                *own = own.start + outputs.start..own.start + outputs.end;
            }
            Ok(block)
        };
        let blocks = parts.iter().map(block).collect::<Result<Vec<_>>>()?;
        let size = |block: &Shard| match is_transposed {
            true => (block.columns.len(), block.rows.len()),
            false => (block.rows.len(), block.columns.len()),
        };
        let rows = blocks.iter().map(|block| size(block).0).sum();
        let matrix = self.empty(rows, blocks.first().map_or(0, |block| size(block).1))?;
        let mut first = 0;
        for block in &blocks {
            let rows = size(block).0 as i64;
            let target = matrix.f_narrow(0, first, rows)?;
            self.fill(block, if is_transposed { target.f_tr()? } else { target })?;
            self.hand_out(block.tensor.id);
            first += rows;
        }
        Ok(matrix)
    }

    fn hand_out(&mut self, id: TensorId) -> Option<Shard> {
        let shard = self.shards.remove(&id)?;
        self.loaded_bytes += shard.elements() * self.kind.elt_size_in_bytes() as u64;
        Some(shard)
    }

    fn empty(&self, rows: usize, columns: usize) -> Result<Tensor> {
        let device = self.device.torch();
        // Blocks arrive on a card in a temporary. Its memory is held meanwhile, or the allocator
        // would put this weight there, and take a new segment for the next block.
        let temporary = || Tensor::f_empty([BLOCK_BYTES as i64], (Kind::Uint8, device));
        let _held = device.is_cuda().then(temporary).transpose()?;
        Ok(Tensor::f_empty([rows as i64, columns as i64], (self.kind, device))?)
    }

    fn fill(&self, shard: &Shard, mut matrix: Tensor) -> Result<()> {
        let id = shard.tensor.id;
        match self.weights {
            Weights::Checkpoint(checkpoint) => self.read(checkpoint, shard, &matrix)?,
            Weights::Random => {
                // Every rank that holds a block, now or after a restart, must draw the same one.
                let mut block = DefaultHasher::new();
                (id, &shard.rows, &shard.columns).hash(&mut block);
                tch::manual_seed(block.finish() as i64);
                let is_norm = shard.tensor.shape.len() == 1 && !id.bias;
                let _ = matrix.f_normal_(if is_norm { 1.0 } else { 0.0 }, 0.02)?;
                self.progress.tick();
            }
        }
        Ok(())
    }

    fn read(&self, checkpoint: &Checkpoint, shard: &Shard, matrix: &Tensor) -> Result<()> {
        let id = shard.tensor.id;
        let location = checkpoint.tensors.get(&id);
        let location = location.ok_or_else(|| Error::fault(format!("no file holds {id:?}")))?;
        let file = &checkpoint.files[location.file];
        let unreadable = |error: io::Error| {
            Error::configuration(format!("cannot read {}: {error}", file.path.display()))
        };
        let element = location.dtype.bytes();
        let source = FileSlice {
            file: File::open(&file.path).map_err(unreadable)?,
            offset: location.offset,
            row_bytes: shard.tensor.columns() * element,
            columns: shard.columns.start * element..shard.columns.end * element,
        };
        let block_rows = (BLOCK_BYTES / source.row_bytes).max(1);
        for done in (0..shard.rows.len()).step_by(block_rows) {
            let rows = block_rows.min(shard.rows.len() - done);
            let mut target = matrix.f_narrow(0, done as i64, rows as i64)?;
            let mut staging = self.staging(&target, kind_of(location.dtype))?;
            source
                .copy(shard.rows.start + done, bytes_mut(&mut staging), &self.readers)
                .map_err(unreadable)?;
            if staging.data_ptr() != target.data_ptr() {
                // The conversion is faster on the card, and rounds as it would on the host.
                let moved = staging.f_to_device_(target.device(), staging.kind(), true, false)?;
                target.f_copy_(&moved)?;
            }
            self.progress.tick();
        }
        // This is checked afterwards, so that a write during the copy is noticed too.
        file.check_opened(&source.file).map_err(unreadable)
    }

    /// Host memory for a block as the file has it: the target itself where that will do.
    fn staging(&self, target: &Tensor, stored: Kind) -> Result<Tensor> {
        match self.device {
            Device::Cpu { .. } if stored == self.kind && target.is_contiguous() => {
                Ok(target.shallow_clone())
            }
            Device::Cpu { .. } => Ok(Tensor::f_empty(target.size(), (stored, tch::Device::Cpu))?),
            // libtorch reuses a pinned block once its copy to the card has ended.
            Device::Cuda { .. } => crate::sys::torch::pinned(&target.size(), stored),
        }
    }
}
