//! Opens a GGUF model, whose files also hold its configuration and its tokenizer.

use std::path::PathBuf;

use crynux_protocol::description::DType;
use crynux_protocol::weights::Weights;

use super::{Llm, Preprocessor};
use crate::devices::Machine;
use crate::engine::OpenError;
use crate::models::FileSet;
use crate::models::gguf::GgufModel;
use crate::models::hub::{GgufFiles, HubError};
use crate::planner::PlanOptions;

/// Fetches a model unless it cannot run, and returns the path of its first file.
pub fn fetch_gguf(files: GgufFiles) -> Result<PathBuf, HubError> {
    if !files.is_on_disk() {
        files.describe()?.vocabulary?;
    }
    let mut paths = files.fetch()?;
    GgufModel::open(&paths)?;
    Ok(paths.swap_remove(0))
}

impl Llm {
    pub(super) fn open_gguf(
        files: GgufFiles,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        // What is not supported or cannot fit is refused before it is downloaded.
        if !files.is_on_disk() {
            let model = files.describe()?;
            model.vocabulary.map_err(HubError::from)?;
            super::check_fit(model.config, dtype, machine, options)?;
        }
        let mut paths = files.fetch()?;
        let (model, checkpoint) = GgufModel::open(&paths).map_err(HubError::from)?;
        let preprocessor = Preprocessor::of_gguf(model.vocabulary.map_err(HubError::from)?);
        let (settings, weights) = (FileSet::of_settings(Vec::new), Weights::Checkpoint(checkpoint));
        let path = paths.swap_remove(0);
        let llm = Self::new(path, settings, model.config, weights, dtype, machine, options)?;
        Ok(Self { preprocessor, ..llm })
    }

    pub fn is_gguf(&self) -> bool {
        self.preprocessor.is_of_gguf()
    }
}
