//! What is known of a model before its weights are downloaded.

use std::path::PathBuf;

use crynux_protocol::description::{DType, Description};

use crate::devices::Machine;
use crate::engine::OpenError;
use crate::models::gguf::{GgufError, GgufHead, Vocabulary};
use crate::models::hub::{self, FetchScope, GgufFiles, HubOptions};
use crate::models::{HeadError, ModelConfig};
use crate::planner::{self, PlanError, PlanOptions};
use crate::text::prompt::{Tokenizer, TokenizerMode};

pub struct Outline {
    /// For a GGUF model, its first file.
    pub folder: PathBuf,
    pub config: ModelConfig,
    gguf: Option<GgufOutline>,
}

struct GgufOutline {
    vocabulary: Result<Vocabulary, GgufError>,
    head: Result<Option<GgufHead>, GgufError>,
}

impl Outline {
    /// Fetches no more than `scope` says. Of a GGUF model it reads only the headers.
    pub fn read(name: &str, scope: FetchScope, hub: &HubOptions) -> Result<Self, OpenError> {
        if let Some(files) = GgufFiles::find(name, hub)? {
            let model = files.describe()?;
            let gguf = Some(GgufOutline { vocabulary: model.vocabulary, head: model.head });
            return Ok(Self { folder: files.paths()[0].clone(), config: model.config, gguf });
        }
        let folder = hub::fetch(name, scope, hub)?;
        Ok(Self { config: ModelConfig::load(&folder)?, folder, gguf: None })
    }

    /// The error is in words.
    pub(super) fn tokenizer(&self) -> Result<Tokenizer, String> {
        let loaded = match self.gguf.as_ref().map(|gguf| &gguf.vocabulary) {
            None => Tokenizer::load(&self.folder, TokenizerMode::TokenizerJson),
            Some(Ok(vocabulary)) => Tokenizer::of_gguf(vocabulary, &self.folder),
            Some(Err(error)) => return Err(error.to_string()),
        };
        loaded.map_err(|error| error.to_string())
    }

    pub(super) fn take_prediction_head(&mut self) -> Result<Option<Description>, HeadError> {
        let Some(gguf) = &mut self.gguf else { return self.config.expected_head(&self.folder) };
        Ok(std::mem::replace(&mut gguf.head, Ok(None))?.map(|head| head.description))
    }
}

/// Plans a model whose weights may not be here yet.
pub(super) fn check_fit(
    config: ModelConfig,
    drafter: Option<&Description>,
    dtype: Option<DType>,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(), PlanError> {
    let likely_dtype = config.dtype.unwrap_or(DType::Float16);
    let (model, likely_dtype) =
        planner::apply_precision(config.description, dtype, likely_dtype, machine, options)?;
    planner::plan_with_drafter(&model, drafter, likely_dtype, machine, options).map(drop)
}
