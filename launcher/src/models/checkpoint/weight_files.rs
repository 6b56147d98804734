//! Finds the safetensors files that make up a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use crynux_protocol::description::DType;
use serde::Deserialize;
use serde_json::Value;

use super::file::{self, FileProblem, file_names};
use super::header::{self, TensorInfo};
use super::locate::CheckpointError;
use crate::models::quantization::lone_quantized_file;

const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const INDEX_SUFFIX: &str = ".safetensors.index.json";
const INDEX_LIMIT: u64 = 64 << 20;

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    metadata: Value,
    weight_map: BTreeMap<String, String>,
}

pub struct WeightFiles {
    /// The index, or the only file.
    pub source: PathBuf,
    /// Absolute paths, sorted by name.
    pub files: Vec<PathBuf>,
    /// The index in `files` of each tensor's file, if the checkpoint has an index.
    pub weight_map: Option<BTreeMap<String, usize>>,
    declared_dtype: Option<DType>,
}

impl WeightFiles {
    /// `named` is the configuration's `transformers_weights`, if it has one.
    pub fn find(folder: &Path, named: Option<&str>) -> Result<Self, CheckpointError> {
        let folder = std::path::absolute(folder).map_err(CheckpointError::reading(folder))?;
        let name = match named {
            Some(name) => name.to_owned(),
            None => entry_point(&folder)?,
        };
        let source = inside(&folder, &name)
            .map_err(CheckpointError::reading(&folder.join("config.json")))?;
        if !name.ends_with(INDEX_SUFFIX) {
            let files = vec![source.clone()];
            return Ok(Self { source, files, weight_map: None, declared_dtype: None });
        }
        Self::from_index(&folder, &source).map_err(CheckpointError::reading(&source))
    }

    pub fn from_index(folder: &Path, path: &Path) -> Result<Self, FileProblem> {
        let index: Index = file::read_json(path, INDEX_LIMIT)?;
        let names: BTreeSet<&String> = index.weight_map.values().collect();
        let indices: BTreeMap<&String, usize> = names.iter().copied().zip(0..).collect();
        let tensor_files =
            index.weight_map.iter().map(|(tensor, file)| (tensor.clone(), indices[file]));
        Ok(Self {
            source: path.into(),
            files: names.iter().map(|name| inside(folder, name)).collect::<Result<_, _>>()?,
            weight_map: Some(tensor_files.collect()),
            declared_dtype: index.metadata["dtype"].as_str().and_then(|name| name.parse().ok()),
        })
    }

    /// The files that hold a tensor whose name is `wanted`, as far as an index tells.
    pub fn with_only(self, wanted: impl Fn(&str) -> bool) -> Self {
        let Some(mut weight_map) = self.weight_map else { return self };
        weight_map.retain(|name, _| wanted(name));
        let kept = Vec::from_iter(BTreeSet::from_iter(weight_map.values().copied()));
        weight_map.values_mut().for_each(|file| *file = kept.partition_point(|it| it < file));
        let files = kept.iter().map(|&file| self.files[file].clone()).collect();
        Self { files, weight_map: Some(weight_map), ..self }
    }

    /// The stored tensors' names, unless they are in a file that cannot be read.
    pub fn names(&self) -> Option<Vec<String>> {
        Some(match &self.weight_map {
            Some(weight_map) => weight_map.keys().cloned().collect(),
            None => header::read(&self.source).ok()?.into_keys().collect(),
        })
    }

    /// The index's dtype, else that of the first file's first floating-point tensor by name.
    pub fn dtype(&self) -> Option<DType> {
        self.declared_dtype.or_else(|| {
            header::read(self.files.first()?).ok()?.values().find_map(TensorInfo::supported_dtype)
        })
    }
}

/// As in transformers, a single file wins over an index. A lone index may have any name.
fn entry_point(folder: &Path) -> Result<String, CheckpointError> {
    let standard = [SINGLE_FILE, INDEX];
    if let Some(name) = standard.into_iter().find(|name| folder.join(name).is_file()) {
        return Ok(name.into());
    }
    let names = file_names(folder).map_err(CheckpointError::reading(folder))?;
    // A standard name that is not a file is still chosen, so that opening it explains the problem.
    if let Some(name) = standard.into_iter().find(|name| names.contains(*name)) {
        return Ok(name.into());
    }
    let indexes: Vec<_> = names.iter().filter(|name| name.ends_with(INDEX_SUFFIX)).collect();
    if let [index] = indexes[..] {
        return Ok(index.clone());
    }
    if let Some(name) = lone_quantized_file(&names) {
        return Ok(name.clone());
    }
    let folder = folder.to_owned();
    let ending = |suffix: &str| names.iter().find(|name| name.ends_with(suffix)).cloned();
    let is_pickle = |name: &&String| {
        let pickled = [".bin", ".pt", ".pth"].iter().any(|suffix| name.ends_with(suffix));
        pickled && *name != "training_args.bin"
    };
    Err(match (ending(".safetensors"), names.iter().find(is_pickle)) {
        (Some(example), _) => CheckpointError::NoIndex { folder, example },
        (None, Some(example)) => CheckpointError::Pickle { folder, example: example.clone() },
        (None, None) => CheckpointError::NoWeights(folder),
    })
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf, FileProblem> {
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if Path::new(name).components().all(descends) {
        Ok(folder.join(name))
    } else {
        Err(FileProblem::Escapes(name.into()))
    }
}
