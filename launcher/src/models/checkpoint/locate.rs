//! Finds each of a description's tensors in the weight files, and checks its shape and dtype.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crynux_protocol::description::{Description, Part, TensorId, TensorSpec};
use crynux_protocol::weights::{Checkpoint, Location, StampedFile};

use super::file::{self, FileProblem};
use super::header::{self, Header};
use super::weight_files::WeightFiles;
use crate::models::families::{TensorLocator, TensorNames, TensorSource};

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
) -> Result<Checkpoint, CheckpointError> {
    let opened = weight_files.files.iter().map(|path| open_weights(path));
    let (files, headers) = opened.collect::<Result<_, _>>()?;
    let contents = OpenCheckpoint { weight_files, headers, locator: names.of(model) };

    let mut tensors = BTreeMap::new();
    for tensor in model.tensors() {
        let location = if model.tied_head && tensor.id.part == Part::Embedding {
            contents.find_tied(&tensor)?
        } else {
            contents.find(&tensor)?
        };
        let location = location.ok_or_else(|| {
            let name = contents.locator.sources(&tensor).swap_remove(0).name;
            CheckpointError::MissingTensor { path: contents.weight_files.source.clone(), name }
        })?;
        tensors.insert(tensor.id, location);
    }
    Ok(Checkpoint { files, tensors, encoded: BTreeMap::new() })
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
    weight_files: WeightFiles,
    /// One header for each weight file.
    headers: Vec<Header>,
    locator: TensorLocator<'a>,
}

impl OpenCheckpoint<'_> {
    fn file_of(&self, name: &str) -> Option<usize> {
        match &self.weight_files.weight_map {
            Some(weight_map) => weight_map.get(name).copied(),
            None => self.headers[0].contains_key(name).then_some(0),
        }
    }

    fn find(&self, tensor: &TensorSpec) -> Result<Option<Location>, CheckpointError> {
        let mut sources = self.locator.sources(tensor).into_iter();
        let found = sources.find_map(|source| Some((self.file_of(&source.name)?, source)));
        let Some((file, TensorSource { name, shape, element_offset })) = found else {
            return Ok(None);
        };
        let path = self.weight_files.files[file].clone();
        let Some(stored) = self.headers[file].get(&name) else {
            return Err(CheckpointError::WrongIndex { path, name });
        };
        let Some(dtype) = stored.supported_dtype() else {
            return Err(CheckpointError::DType { path, name, dtype: stored.dtype.to_string() });
        };
        if stored.shape != shape {
            let (actual, expected) = (stored.shape.clone(), shape);
            return Err(CheckpointError::Shape { path, name, actual, expected });
        }
        Ok(Some(Location {
            file,
            offset: stored.offset + element_offset * dtype.bytes() as u64,
            dtype,
        }))
    }

    /// A tied matrix may be stored under either name, or both. Where the two differ transformers
    /// unties them, which the plan, made from the configuration, does not account for.
    fn find_tied(&self, embedding: &TensorSpec) -> Result<Option<Location>, CheckpointError> {
        let as_embedding = self.find(embedding)?;
        let as_head =
            self.find(&TensorSpec { id: TensorId::weight(None, Part::Head), ..embedding.clone() })?;
        if let (Some(first), Some(head)) = (as_embedding, as_head) {
            let path = &self.weight_files.files[head.file];
            let equal = self.equal([first, head], embedding.elements());
            if !equal.map_err(CheckpointError::reading(path))? {
                return Err(CheckpointError::HeadDiffers(path.clone()));
            }
        }
        Ok(as_embedding.or(as_head))
    }

    fn equal(&self, [left, right]: [Location; 2], elements: u64) -> io::Result<bool> {
        const CHUNK: usize = 1 << 20;
        if left.dtype != right.dtype {
            return Ok(false);
        }
        let length = elements * left.dtype.bytes() as u64;
        let left_file = File::open(&self.weight_files.files[left.file])?;
        let right_file = File::open(&self.weight_files.files[right.file])?;
        let (mut left_bytes, mut right_bytes) = (vec![0; CHUNK], vec![0; CHUNK]);
        for start in (0..length).step_by(CHUNK) {
            let size = CHUNK.min((length - start) as usize);
            left_file.read_exact_at(&mut left_bytes[..size], left.offset + start)?;
            right_file.read_exact_at(&mut right_bytes[..size], right.offset + start)?;
            if left_bytes[..size] != right_bytes[..size] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
