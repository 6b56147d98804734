//! A GGUF model, as its headers describe it.

use std::path::PathBuf;

use crynux_protocol::description::{DType, Description, Part, TensorId};
use crynux_protocol::draft::Drafter;
use crynux_protocol::weights::gguf::GgufTensor;
use crynux_protocol::weights::{Checkpoint, Encoding, Location, StampedFile, Weights};

use super::config::{EMBEDDING, config_json};
use super::error::{GgufError, Problem};
use super::locate::{Tensors, fit_projections, locate, locate_head};
use super::parts::Parts;
use super::source::{LocalFile, Source};
use super::vocabulary::Vocabulary;
use crate::models::ModelConfig;

pub struct GgufModel {
    pub config: ModelConfig,
    /// A model can be planned and timed without one.
    pub vocabulary: Result<Vocabulary, GgufError>,
    /// A model runs without one.
    pub head: Result<Option<GgufHead>, GgufError>,
    tensors: Tensors,
}

/// A prediction head, whose tensors lie in its model's files.
pub struct GgufHead {
    pub description: Description,
    tensors: Tensors,
}

impl GgufHead {
    pub fn into_drafter(self, files: &[StampedFile]) -> Drafter {
        let checkpoint = checkpoint(&self.description, &self.tensors, files.into());
        Drafter { description: self.description, weights: Weights::Checkpoint(checkpoint) }
    }
}

impl GgufModel {
    /// Reads and checks the headers of all of a model's files, in order. There is at least one.
    pub fn read(sources: &[&dyn Source]) -> Result<Self, GgufError> {
        let mut parts = Parts::read(sources)?;
        let config = config_json(&parts).and_then(|json| Ok(ModelConfig::from_json(&json)?));
        let mut config = config.map_err(|problem| parts.error(0, problem))?;
        fit_projections(&mut config.description, &parts);
        let tensors = locate(&config.description, &parts)?;
        config.description.set_formats(|tensor| tensors[&tensor.id].format());
        config.dtype = Some(auto_dtype(&config.description.family, &tensors));
        let lists = std::mem::take(&mut parts.token_lists);
        let (tokens, rows) = (lists.tokens.len(), config.description.vocab);
        if tokens > rows {
            let problem = format!("has {rows} rows, for {tokens} tokens");
            return Err(parts.error(0, Problem::bad_tensor(EMBEDDING, problem)));
        }
        let vocabulary = Vocabulary::new(&parts.metadata, lists).map_err(|it| parts.error(0, it));
        let head = match config.may_have_prediction_head() {
            true => locate_head(&config.description, &parts),
            false => Ok(None),
        };
        let head =
            head.map(|it| it.map(|(description, tensors)| GgufHead { description, tensors }));
        Ok(Self { config, vocabulary, head, tensors })
    }

    /// Also returns where ranks find the tensors, in the versions of the files that were read.
    pub fn open(paths: &[PathBuf]) -> Result<(Self, Checkpoint), GgufError> {
        let open = |path: &PathBuf| -> Result<_, Problem> {
            let stamped = std::path::absolute(path).and_then(StampedFile::now);
            // Opening the file gives the most specific error.
            let file = LocalFile::open(path)?;
            Ok((stamped?, file))
        };
        let opened = paths.iter().map(|path| open(path).map_err(GgufError::at(path)));
        let (stamped, files): (_, Vec<_>) = opened.collect::<Result<_, _>>()?;
        let model = Self::read(&Vec::from_iter(files.iter().map(|file| file as &dyn Source)))?;
        let checkpoint = checkpoint(&model.config.description, &model.tensors, stamped);
        Ok((model, checkpoint))
    }
}

fn checkpoint(model: &Description, tensors: &Tensors, files: Vec<StampedFile>) -> Checkpoint {
    let mut checkpoint = Checkpoint { files, ..Checkpoint::default() };
    for spec in model.tensors() {
        let tensor = tensors[&spec.id];
        let GgufTensor { file, offset, row_order, column_order, transform, .. } = tensor;
        let is_unchanged = (row_order, column_order, transform) == (None, None, None)
            && !model.is_transposed(&spec);
        if let Some(dtype) = tensor.block_type.dtype().filter(|_| is_unchanged) {
            checkpoint.tensors.insert(spec.id, Location { file, offset, dtype });
        } else {
            checkpoint.encoded.insert(spec.id, Encoding::Gguf(tensor));
        }
    }
    checkpoint
}

/// A file of floats runs in its embedding's dtype, since its vectors are always float32.
fn auto_dtype(family: &str, tensors: &Tensors) -> DType {
    let is_quantized = tensors.values().any(|tensor| tensor.format().is_some());
    match tensors[&TensorId::weight(None, Part::Embedding)].block_type.dtype() {
        // Gemma's activations overflow float16. llama.cpp keeps them in float32.
        Some(DType::Float16) if family.starts_with("gemma") => DType::BFloat16,
        Some(dtype) if !is_quantized => dtype,
        _ => DType::BFloat16,
    }
}
