//! Finds each of a description's tensors in the weight files, and checks its shape and dtype.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crynux_protocol::description::{Description, Part, TensorId, TensorSpec};
use crynux_protocol::weights::quantized::{QuantizedTensor, Start};
use crynux_protocol::weights::{Checkpoint, Encoding, Location, StampedFile, Strided};

use super::contents::{Contents, Stored};
use super::file::{self, FileProblem};
use super::header::{self, Header};
use super::quantized::{StoredMatrix, code_name};
use super::weight_files::WeightFiles;
use crate::models::families::{TensorLocator, TensorNames, TensorSource};
use crate::models::quantization::Quantization;

#[derive(Debug, thiserror::Error)]
pub enum CheckpointError {
    #[error("cannot read {}: {problem}", path.display())]
    File { path: PathBuf, problem: FileProblem },
    #[error(
        "{} has no model.safetensors or model.safetensors.index.json; download the weights",
        .0.display()
    )]
    NoWeights(PathBuf),
    #[error(
        "{} has {example} but no model.safetensors.index.json; download the index, or name a \
         single file model.safetensors",
        folder.display()
    )]
    NoIndex { folder: PathBuf, example: String },
    #[error(
        "{} has only pickled weights ({example}), which are not supported; convert them to \
         safetensors",
        folder.display()
    )]
    Pickle { folder: PathBuf, example: String },
    #[error(
        "the tensor {name} is missing from {}; check that config.json belongs to these weights, \
         or download the model again",
        path.display()
    )]
    MissingTensor { path: PathBuf, name: String },
    #[error(
        "the tensor {name} is missing from {}, where the index puts it; download the model again",
        path.display()
    )]
    WrongIndex { path: PathBuf, name: String },
    #[error(
        "the tensor {name} in {} has the shape {actual:?}, but config.json implies {expected:?}; \
         check that config.json belongs to these weights",
        path.display()
    )]
    Shape { path: PathBuf, name: String, actual: Vec<usize>, expected: Vec<usize> },
    #[error(
        "the tensor {name} in {} is {dtype}, which is not supported; use a float32, float16 or \
         bfloat16 checkpoint",
        path.display()
    )]
    DType { path: PathBuf, name: String, dtype: String },
    #[error(
        "the tensor {name} in {} {problem}; check that the quantisation settings belong to these \
         weights, or download the model again",
        path.display()
    )]
    Mismatch { path: PathBuf, name: String, problem: String },
    #[error("the tensor {name} in {} {problem}", path.display())]
    Unusable { path: PathBuf, name: String, problem: String },
    #[error(
        "config.json ties lm_head to the embedding, but {} holds a different lm_head.weight, \
         which is not supported; set `tie_word_embeddings` to false in config.json",
        .0.display()
    )]
    HeadDiffers(PathBuf),
    #[error("{} has no {name}; {advice}", folder.display())]
    NoFile { folder: PathBuf, name: String, advice: String },
    #[error("cannot use the LoRA {}: {problem}", path.display())]
    Lora { path: PathBuf, problem: String },
}

impl CheckpointError {
    pub(in crate::models) fn reading<E: Into<FileProblem>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |problem| Self::File { path: path.into(), problem: problem.into() }
    }
}

pub fn locate(
    model: &Description,
    names: &TensorNames,
    weight_files: WeightFiles,
    quantization: Option<&Quantization>,
) -> Result<Checkpoint, CheckpointError> {
    let (files, contents) = Contents::open(weight_files)?;
    let open = OpenCheckpoint { contents, model, locator: names.of(model), quantization };
    let (mut tensors, mut encoded, mut quantized) =
        (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for tensor in model.tensors() {
        let found = if model.tied_head && tensor.id.part == Part::Embedding {
            open.find_tied(&tensor)?
        } else {
            open.find(&tensor)?
        };
        match found.ok_or_else(|| open.missing(&tensor))? {
            Found::Plain(location) => _ = tensors.insert(tensor.id, location),
            Found::Strided(floats) => _ = encoded.insert(tensor.id, Encoding::Strided(floats)),
            Found::Quantized(matrix) => _ = quantized.insert(tensor.id, *matrix),
        }
    }
    permute_experts_alike(&mut quantized);
    encoded.extend(quantized.into_iter().map(|(id, matrix)| (id, Encoding::Quantized(matrix))));
    Ok(Checkpoint { files, tensors, encoded })
}

/// Experts stay packed only if they have one format, and one that calibration never chose may have
/// its groups in order.
fn permute_experts_alike(matrices: &mut BTreeMap<TensorId, QuantizedTensor>) {
    let is_permuted = |(id, matrix): (&TensorId, &QuantizedTensor)| {
        (id.part.is_of_expert() && matrix.format.is_permuted).then_some((id.layer, id.part))
    };
    let permuted = BTreeSet::from_iter(matrices.iter().filter_map(is_permuted));
    for (id, matrix) in matrices {
        matrix.format.is_permuted |= permuted.contains(&(id.layer, id.part));
    }
}

/// A file's header, and the version of the file that it belongs to.
pub fn open_weights(path: &Path) -> Result<(StampedFile, Header), CheckpointError> {
    let file = stamp_weights(path)?;
    Ok((file, header::read(path).map_err(CheckpointError::reading(path))?))
}

pub fn stamp_weights(path: &Path) -> Result<StampedFile, CheckpointError> {
    // Opening the file first gives the most specific error.
    let stamped = file::open(path).and_then(|_| Ok(StampedFile::now(path)?));
    stamped.map_err(CheckpointError::reading(path))
}

struct OpenCheckpoint<'a> {
    contents: Contents,
    model: &'a Description,
    locator: TensorLocator<'a>,
    quantization: Option<&'a Quantization>,
}

enum Found {
    Plain(Location),
    Strided(Strided),
    Quantized(Box<QuantizedTensor>),
}

impl OpenCheckpoint<'_> {
    fn find(&self, tensor: &TensorSpec) -> Result<Option<Found>, CheckpointError> {
        for source in self.locator.sources(tensor) {
            let is_transposed = self.model.is_transposed(tensor);
            if let Some(settings) = self.quantization
                && let Some(stored) =
                    StoredMatrix::new(&self.contents, tensor, &source, is_transposed)
                && let Some(matrix) = stored.find(settings)?
            {
                return Ok(Some(Found::Quantized(matrix.into())));
            }
            if let Some(stored) = self.contents.get(&source.name)? {
                return floats(stored, source, tensor.columns()).map(Some);
            }
        }
        Ok(None)
    }

    /// The error names the tensor that would hold the codes, if the settings quantise it.
    fn missing(&self, tensor: &TensorSpec) -> CheckpointError {
        let mut sources = self.locator.sources(tensor);
        let settings = self.quantization.filter(|_| tensor.shape.len() == 2);
        let codes = sources.iter().find_map(|TensorSource { name, .. }| {
            Some(code_name(name, settings?.scheme_of(tensor.id.part, &[name])?.container))
        });
        self.contents.missing(codes.unwrap_or_else(|| sources.swap_remove(0).name))
    }

    /// A tied matrix may be stored under either name, or both. Where the two differ transformers
    /// unties them, which the plan, made from the configuration, does not account for.
    fn find_tied(&self, embedding: &TensorSpec) -> Result<Option<Found>, CheckpointError> {
        let as_embedding = self.find(embedding)?;
        let as_head =
            self.find(&TensorSpec { id: TensorId::weight(None, Part::Head), ..embedding.clone() })?;
        let (file, is_equal) = match (&as_embedding, &as_head) {
            (None, _) | (_, None) => return Ok(as_embedding.or(as_head)),
            (Some(Found::Plain(first)), Some(Found::Plain(head))) => {
                (head.file, self.equal([*first, *head], embedding.elements())?)
            }
            (_, Some(Found::Plain(head) | Found::Strided(Strided { location: head, .. }))) => {
                (head.file, false)
            }
            (_, Some(Found::Quantized(head))) => (head.codes.start.file, false),
        };
        match is_equal {
            true => Ok(as_embedding),
            false => Err(CheckpointError::HeadDiffers(self.contents.path(file).into())),
        }
    }

    fn equal(&self, [left, right]: [Location; 2], elements: u64) -> Result<bool, CheckpointError> {
        const CHUNK: usize = 1 << 20;
        if left.dtype != right.dtype {
            return Ok(false);
        }
        let length = elements * left.dtype.bytes() as u64;
        for start in (0..length).step_by(CHUNK) {
            let read = |Location { file, offset, .. }| {
                let size = CHUNK.min((length - start) as usize);
                self.contents.read(Start { file, offset: offset + start }, size)
            };
            if read(left)? != read(right)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn floats(stored: Stored, source: TensorSource, columns: usize) -> Result<Found, CheckpointError> {
    let Stored { info, file, path, .. } = stored;
    let is_transposed = source.is_transposed(&info.shape);
    let TensorSource { name, mut shape, expert, first_row, row_step, .. } = source;
    let Some(dtype) = info.supported_dtype() else {
        let (path, dtype) = (path.into(), info.dtype.to_string());
        return Err(CheckpointError::DType { path, name, dtype });
    };
    let [down, across] = if is_transposed { [1, shape[1]] } else { [columns, 1] };
    if is_transposed {
        shape.swap(1, 2);
    }
    if info.shape != shape {
        let (path, actual) = (path.into(), info.shape.clone());
        return Err(CheckpointError::Shape { path, name, actual, expected: shape });
    }
    let before = expert.map_or(0, |expert| expert * shape[1..].iter().product::<usize>());
    let offset = info.offset + ((before + first_row * down) * dtype.bytes()) as u64;
    let (location, strides) = (Location { file, offset, dtype }, [row_step * down, across]);
    Ok(match strides == [columns, 1] {
        true => Found::Plain(location),
        false => Found::Strided(Strided { location, strides }),
    })
}
