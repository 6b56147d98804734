//! Finds each of a pipeline's tensors in its weight files, and checks its shape and dtype.

use std::collections::BTreeMap;

use crynux_protocol::diffusion::{Component, Pipeline};
use crynux_protocol::weights::{Checkpoint, Location, StampedFile, Weights};

use super::lora::Lora;
use super::{PipelinePaths, files};
use crate::models::CheckpointError;
use crate::models::checkpoint::header::Header;
use crate::models::checkpoint::{open_weights, stamp_weights};

/// What the VAE's attention was called before diffusers 0.17.
const LEGACY_NAMES: [(&str, &str); 4] = [
    (".to_q.", ".query."),
    (".to_k.", ".key."),
    (".to_v.", ".value."),
    (".to_out.0.", ".proj_attn."),
];

/// Finds and checks every tensor, and adds a LoRA's adapters to the pipeline.
pub fn locate(
    pipeline: &mut Pipeline,
    sources: &PipelinePaths,
) -> Result<Weights, CheckpointError> {
    let mut checkpoint = Checkpoint::default();
    let mut lora_matrices = BTreeMap::new();
    pipeline.adapters.clear();
    if let Some((path, strength)) = &sources.lora {
        // The LoRA is the checkpoint's first file.
        checkpoint.files.push(stamp_weights(&files::of_lora(path)?)?);
        let lora = Lora::read(&checkpoint.files[0].path, pipeline, *strength)?;
        (pipeline.adapters, lora_matrices) = (lora.adapters, lora.matrices);
    }
    let mut network = NetworkFiles::default();
    for (unit, component) in pipeline.components().into_iter().enumerate() {
        if network.name != component.network() {
            network = NetworkFiles::open(sources, component.network(), &mut checkpoint.files)?;
        }
        for (name, tensor) in pipeline.tensors(unit) {
            let location = match lora_matrices.get(&format!("{}.{name}", network.name)) {
                Some(&(offset, dtype)) => Location { file: 0, offset, dtype },
                None => network.find(
                    &stored_names(component, &name),
                    tensor.shape,
                    &checkpoint.files,
                )?,
            };
            checkpoint.tensors.insert(tensor.id, location);
        }
    }
    Ok(Weights::Checkpoint(checkpoint))
}

/// The names that a tensor may be stored under, the most usual first.
fn stored_names(component: Component, name: &str) -> Vec<String> {
    let under = |prefixes: &[&str]| prefixes.iter().map(|it| format!("{it}{name}")).collect();
    match component {
        Component::Encoder(_) => under(&["text_model.", ""]),
        Component::SafetyChecker => under(&["vision_model.vision_model.", "vision_model.", ""]),
        Component::Unet(_) => vec![name.into()],
        Component::Vae => {
            let legacy =
                LEGACY_NAMES.iter().fold(name.to_owned(), |it, (new, old)| it.replace(new, old));
            vec![name.into(), legacy]
        }
    }
}

/// A shape without the trailing ones, since a matrix and a 1×1 convolution's weight are the same
/// bytes.
pub fn squeezed(shape: &[usize]) -> &[usize] {
    &shape[..shape.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)]
}

#[derive(Default)]
struct NetworkFiles {
    name: &'static str,
    /// The index of the network's first file in the checkpoint.
    first_file: usize,
    headers: Vec<Header>,
}

impl NetworkFiles {
    fn open(
        sources: &PipelinePaths,
        name: &'static str,
        all: &mut Vec<StampedFile>,
    ) -> Result<Self, CheckpointError> {
        let (first_file, own) = (all.len(), files::of_network(sources, name)?);
        let (own, headers): (Vec<_>, _) =
            own.iter().map(|path| open_weights(path)).collect::<Result<_, _>>()?;
        all.extend(own);
        Ok(Self { name, first_file, headers })
    }

    fn find(
        &self,
        names: &[String],
        expected: Vec<usize>,
        files: &[StampedFile],
    ) -> Result<Location, CheckpointError> {
        let found = self.headers.iter().zip(self.first_file..).find_map(|(header, file)| {
            Some((file, names.iter().find_map(|name| header.get_key_value(name))?))
        });
        let Some((file, (name, stored))) = found else {
            let path = files.get(self.first_file).map_or(self.name.into(), |it| it.path.clone());
            return Err(CheckpointError::MissingTensor { path, name: names[0].clone() });
        };
        let (path, name) = (files[file].path.clone(), name.clone());
        let Some(dtype) = stored.supported_dtype() else {
            return Err(CheckpointError::DType { path, name, dtype: stored.dtype.to_string() });
        };
        if squeezed(&stored.shape) != squeezed(&expected) {
            let actual = stored.shape.clone();
            return Err(CheckpointError::Shape { path, name, actual, expected });
        }
        Ok(Location { file, offset: stored.offset, dtype })
    }
}
