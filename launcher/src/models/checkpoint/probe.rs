//! Inspects a checkpoint whose files may not all be on disk yet. File errors are left to `locate`.

use std::cell::OnceCell;

use crynux_protocol::description::{Description, Part, TensorId, TensorSpec};

use super::header::{self, Header, TensorInfo};
use super::quantized::code_names;
use super::weight_files::WeightFiles;
use crate::models::families::{TensorLocator, TensorNames};

pub struct CheckpointProbe<'a> {
    weight_files: WeightFiles,
    /// One header for each weight file, read when it is first needed.
    headers: Vec<OnceCell<Option<Header>>>,
    model: &'a Description,
    locator: TensorLocator<'a>,
}

impl<'a> CheckpointProbe<'a> {
    pub fn new(model: &'a Description, names: &'a TensorNames, weight_files: WeightFiles) -> Self {
        let headers = weight_files.files.iter().map(|_| OnceCell::new()).collect();
        Self { weight_files, headers, model, locator: names.of(model) }
    }

    pub fn has_head_and_embedding(&self) -> bool {
        [Part::Embedding, Part::Head].into_iter().all(|part| {
            let tensor = TensorSpec { id: TensorId::weight(None, part), shape: vec![0] };
            self.contains(&tensor) == Some(true)
        })
    }

    /// The name of the first tensor of the vision tower that is known to be missing.
    pub fn missing_from_tower(&self) -> Option<String> {
        let mut tower = self.model.tensors_with(0..0).into_iter();
        let missing =
            tower.find(|it| it.id.part == Part::Vision && self.contains(it) == Some(false));
        Some(self.locator.sources(&missing?).swap_remove(0).name)
    }

    /// A matrix that every quantiser converts: a middle layer's down projection, since some skip
    /// the outer layers, the attention or the shared expert.
    pub fn typical_matrix(&self) -> Option<(&String, &TensorInfo)> {
        let middle = self.model.layers.len() / 2;
        let tensors = self.model.tensors_with(middle..middle + 1);
        let matrix = |part| tensors.iter().find(|it| it.id.part == part && !it.id.bias);
        self.names(matrix(Part::ExpertDown).or_else(|| matrix(Part::Down))?)
            .find_map(|name| self.header(self.file_of(&name)?)?.get_key_value(&name))
    }

    /// Whether the checkpoint has the tensor, if that is known. A file's header overrides the
    /// index.
    fn contains(&self, tensor: &TensorSpec) -> Option<bool> {
        if self.weight_files.weight_map.is_none() {
            self.header(0)?;
        }
        let is_in =
            |file, name: &str| self.header(file).is_none_or(|header| header.contains_key(name));
        Some(self.names(tensor).any(|name| self.file_of(&name).is_some_and(|it| is_in(it, &name))))
    }

    /// Every name that the tensor may have, quantised or not.
    fn names(&self, tensor: &TensorSpec) -> impl Iterator<Item = String> {
        self.locator.sources(tensor).into_iter().flat_map(|source| code_names(&source.name))
    }

    fn file_of(&self, name: &str) -> Option<usize> {
        self.weight_files
            .weight_map
            .as_ref()
            .map_or(Some(0), |weight_map| weight_map.get(name).copied())
    }

    fn header(&self, file: usize) -> Option<&Header> {
        self.headers[file]
            .get_or_init(|| header::read(&self.weight_files.files[file]).ok())
            .as_ref()
    }
}
