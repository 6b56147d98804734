//! The tensors of a checkpoint's files, by name.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crynux_protocol::weights::StampedFile;
use crynux_protocol::weights::quantized::Start;

use super::header::{Header, TensorInfo};
use super::locate::{CheckpointError, open_weights};
use super::weight_files::WeightFiles;

pub struct Contents {
    weight_files: WeightFiles,
    /// One header for each weight file.
    headers: Vec<Header>,
}

pub struct Stored<'a> {
    pub name: &'a str,
    pub info: &'a TensorInfo,
    pub file: usize,
    pub path: &'a Path,
}

impl Contents {
    /// Reads every header, and says which version of each file it belongs to.
    pub fn open(weight_files: WeightFiles) -> Result<(Vec<StampedFile>, Self), CheckpointError> {
        let opened = weight_files.files.iter().map(|path| open_weights(path));
        let (files, headers) = opened.collect::<Result<_, _>>()?;
        Ok((files, Self { weight_files, headers }))
    }

    pub fn get(&self, name: &str) -> Result<Option<Stored<'_>>, CheckpointError> {
        let file = match &self.weight_files.weight_map {
            Some(weight_map) => weight_map.get(name).copied(),
            None => self.headers[0].contains_key(name).then_some(0),
        };
        let Some(file) = file else { return Ok(None) };
        let path = self.path(file);
        match self.headers[file].get_key_value(name) {
            Some((name, info)) => Ok(Some(Stored { name, info, file, path })),
            None => Err(CheckpointError::WrongIndex { path: path.into(), name: name.into() }),
        }
    }

    pub fn first_of<const COUNT: usize>(
        &self,
        names: [String; COUNT],
    ) -> Result<Option<Stored<'_>>, CheckpointError> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    /// If none is stored, the error gives the first name.
    pub fn require<const COUNT: usize>(
        &self,
        names: [String; COUNT],
    ) -> Result<Stored<'_>, CheckpointError> {
        let usual = names[0].clone();
        self.first_of(names)?.ok_or_else(|| self.missing(usual))
    }

    pub fn missing(&self, name: String) -> CheckpointError {
        CheckpointError::MissingTensor { path: self.weight_files.source.clone(), name }
    }

    pub fn path(&self, file: usize) -> &Path {
        &self.weight_files.files[file]
    }

    pub fn read(&self, start: Start, length: usize) -> Result<Vec<u8>, CheckpointError> {
        let (path, mut bytes) = (self.path(start.file), vec![0; length]);
        let read = File::open(path).and_then(|file| file.read_exact_at(&mut bytes, start.offset));
        read.map(|()| bytes).map_err(CheckpointError::reading(path))
    }
}

impl Stored<'_> {
    /// It contradicts the quantisation settings.
    pub fn mismatch(&self, problem: impl Into<String>) -> CheckpointError {
        let (path, name) = (self.path.into(), self.name.into());
        CheckpointError::Mismatch { path, name, problem: problem.into() }
    }

    /// No settings would make it usable.
    pub fn unusable(&self, problem: impl Display) -> CheckpointError {
        let (path, name) = (self.path.into(), self.name.into());
        CheckpointError::Unusable { path, name, problem: problem.to_string() }
    }
}
