//! Copies a rank's shards to its device.
//!
//! A file is read one block at a time, so host memory stays small whatever the model's size.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

use crynux_protocol::description::{DType, Description, Format, Part, TensorId, TensorSpec};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::Shard;
use crynux_protocol::progress::ProgressRecord;
use crynux_protocol::weights::{Checkpoint, Encoding, Strided, Weights};
use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::file_slice::FileSlice;
use super::random;
use super::readers::{MappedFiles, Oriented, unreadable};
use super::target::{BLOCK_BYTES, Target};
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::sys::host_memory::{bytes_mut, f32_values_mut};

/// Some file formats interleave rows, so a thread decodes several neighbours.
const DECODED_ROWS: usize = 16;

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

/// Hands out each of a rank's shards once: in the plan's dtype, or packed.
pub struct Loader<'a> {
    pub(super) target: Target<'a>,
    pub(super) weights: &'a Weights,
    dtype: DType,
    /// `None` for an image pipeline.
    model: Option<&'a Description>,
    shards: BTreeMap<TensorId, Shard>,
    files: OnceCell<MappedFiles<'a>>,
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
        let loader = Self::of(device, request, plan.dtype, shards, progress)?;
        Ok(Self { model: Some(description), ..loader })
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
        Ok(Self {
            target: Target::new(device, plan.world_size(), progress)?,
            weights,
            dtype,
            model: None,
            shards: shards.into_iter().map(|shard| (shard.tensor.id, shard)).collect(),
            files: OnceCell::new(),
            loaded_bytes: 0,
        })
    }

    /// Runs `load` with the loader of another model on the same device, and counts its bytes too.
    pub fn with_other<T>(
        &mut self,
        request: &LoadRequest,
        load: impl FnOnce(&mut Loader) -> Result<T>,
    ) -> Result<T> {
        let mut other = Loader::new(self.target.device, request, self.target.progress)?;
        let loaded = load(&mut other)?;
        self.loaded_bytes += other.loaded_bytes;
        Ok(loaded)
    }

    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes
    }

    pub fn dtype(&self) -> DType {
        self.dtype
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
        self.take_as(id, id.part.dtype(self.dtype))
    }

    /// [`Self::take`] in another dtype than the plan's, with no rounding to that on the way.
    pub fn take_as(&mut self, id: TensorId, dtype: DType) -> Result<Option<Tensor>> {
        let Some(shard) = self.hand_out(id) else { return Ok(None) };
        let matrix = self.empty(dtype, shard.rows.len(), shard.columns.len())?;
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
        self.stacked_rows(&Vec::from_iter(ids.into_iter().map(Rows::all)))
    }

    /// The same for parts of shards, as `[outputs, inputs]`.
    pub fn stacked_rows(&mut self, parts: &[Rows]) -> Result<Tensor> {
        let matrix = self.dense(parts)?;
        parts.iter().for_each(|part| drop(self.hand_out(part.id)));
        Ok(matrix)
    }

    pub(super) fn dense(&self, parts: &[Rows]) -> Result<Tensor> {
        let blocks = parts.iter().map(|part| self.block(part)).collect::<Result<Vec<_>>>()?;
        let is_transposed = blocks.iter().any(|block| self.orient(&block.tensor).is_transposed);
        let size = |block: &Shard| match is_transposed {
            true => (block.columns.len(), block.rows.len()),
            false => (block.rows.len(), block.columns.len()),
        };
        let rows = blocks.iter().map(|block| size(block).0).sum();
        let columns = blocks.first().map_or(0, |block| size(block).1);
        let matrix = self.empty(self.dtype, rows, columns)?;
        let mut first = 0;
        for block in &blocks {
            let rows = size(block).0 as i64;
            let target = matrix.f_narrow(0, first, rows)?;
            self.fill(block, if is_transposed { target.f_tr()? } else { target })?;
            first += rows;
        }
        Ok(matrix)
    }

    pub(super) fn block(&self, Rows { id, outputs }: &Rows) -> Result<Shard> {
        let shard = self.shards.get(id).cloned();
        let mut block = shard.ok_or_else(|| Error::fault(format!("the plan lacks {id:?}")))?;
        let is_transposed = self.orient(&block.tensor).is_transposed;
        let own = if is_transposed { &mut block.columns } else { &mut block.rows };
        if let Some(outputs) = outputs {
            *own = own.start + outputs.start..own.start + outputs.end;
        }
        Ok(block)
    }

    pub(super) fn hand_out(&mut self, id: TensorId) -> Option<Shard> {
        let shard = self.shards.remove(&id)?;
        self.loaded_bytes += match self.model {
            Some(model) => shard.bytes(model, self.dtype),
            None => shard.elements() * self.dtype.bytes() as u64,
        };
        Some(shard)
    }

    pub(super) fn format_of(&self, id: TensorId) -> Option<Format> {
        self.model?.formats.get(id)
    }

    pub(super) fn orient(&self, tensor: &TensorSpec) -> Oriented {
        let is_transposed = self.model.is_some_and(|model| model.is_transposed(tensor));
        let (rows, columns) = (tensor.shape[0], tensor.columns());
        let (outputs, depth) = if is_transposed { (columns, rows) } else { (rows, columns) };
        Oriented { id: tensor.id, outputs, depth, is_transposed }
    }

    pub(super) fn files(&self) -> Result<&MappedFiles<'a>> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = MappedFiles::open(self.weights.files())?;
        Ok(self.files.get_or_init(|| files))
    }

    fn empty(&self, dtype: DType, rows: usize, columns: usize) -> Result<Tensor> {
        self.target.empty(&[rows, columns], kind_of(dtype))
    }

    fn fill(&self, shard: &Shard, matrix: Tensor) -> Result<()> {
        let id = shard.tensor.id;
        let Weights::Checkpoint(checkpoint) = self.weights else {
            return random::fill(self.model, shard, &matrix).map(|()| self.target.progress.tick());
        };
        let strides = [shard.tensor.columns(), 1];
        match (checkpoint.tensors.get(&id), checkpoint.encoded.get(&id)) {
            (Some(&location), _) => {
                self.copy(checkpoint, Strided { location, strides }, shard, matrix)
            }
            (_, Some(&Encoding::Strided(floats))) => self.copy(checkpoint, floats, shard, matrix),
            _ => self.decode(checkpoint, shard, matrix),
        }
    }

    /// Blocks keep their stored order on the way, so a card transposes them itself.
    fn copy(
        &self,
        checkpoint: &Checkpoint,
        Strided { location, strides: [down, across] }: Strided,
        shard: &Shard,
        matrix: Tensor,
    ) -> Result<()> {
        if shard.elements() == 0 {
            return Ok(());
        }
        let (lines, own, [stride, step], matrix) = match across > down {
            true => (&shard.columns, &shard.rows, [across, down], matrix.f_tr()?),
            false => (&shard.rows, &shard.columns, [down, across], matrix),
        };
        let (file, element) = (&checkpoint.files[location.file], location.dtype.bytes());
        let source = FileSlice {
            file: File::open(&file.path).map_err(unreadable(file))?,
            offset: location.offset,
            row_bytes: stride * element,
            columns: own.start * step * element..((own.end - 1) * step + 1) * element,
            alternates: (step == 2).then_some(element),
        };
        for (first, block) in blocks(lines, source.row_bytes, &matrix)? {
            self.target.write(block, kind_of(location.dtype), |staging| {
                source
                    .copy(first, bytes_mut(staging), &self.target.threads)
                    .map_err(unreadable(file))
            })?;
        }
        // This is checked afterwards, so that a write during the copy is noticed too.
        file.check_opened(&source.file).map_err(unreadable(file))
    }

    /// For a tensor that is encoded in its file, and not packed on the device.
    fn decode(&self, checkpoint: &Checkpoint, shard: &Shard, matrix: Tensor) -> Result<()> {
        let oriented = self.orient(&shard.tensor);
        let (outputs, inputs, matrix) = match oriented.is_transposed {
            true => (&shard.columns, &shard.rows, matrix.f_tr()?),
            false => (&shard.rows, &shard.columns, matrix),
        };
        self.files()?.read(|files| {
            let (reader, depth) = (oriented.open(checkpoint, files)?, oriented.depth);
            let decode_rows = |first: usize, target: &mut [f32]| {
                let mut whole = vec![0.0; target.len() / inputs.len() * depth];
                reader.read_values(first, depth, &mut whole);
                for (own, row) in target.chunks_mut(inputs.len()).zip(whole.chunks(depth)) {
                    own.copy_from_slice(&row[inputs.clone()]);
                }
            };
            for (first, block) in blocks(outputs, depth * size_of::<f32>(), &matrix)? {
                self.target.write(block, Kind::Float, |staging| {
                    let parts = f32_values_mut(staging).par_chunks_mut(DECODED_ROWS * inputs.len());
                    let decode = |(index, part)| decode_rows(first + index * DECODED_ROWS, part);
                    self.target.threads.install(|| parts.enumerate().for_each(decode));
                    Ok(())
                })?;
            }
            Ok(())
        })
    }
}

/// Cuts `matrix`, which holds a tensor's `rows`, into blocks. Each comes with its first row.
fn blocks(rows: &Range<usize>, row_bytes: usize, matrix: &Tensor) -> Result<Vec<(usize, Tensor)>> {
    let block_rows = (BLOCK_BYTES / row_bytes).max(1);
    Ok(rows.clone().step_by(block_rows).zip(matrix.f_split(block_rows as i64, 0)?).collect())
}
