//! A model whose files are on disk and checked, whether they are safetensors or GGUF.

use std::path::PathBuf;

use crynux_protocol::draft::Drafter;
use crynux_protocol::weights::Weights;

use crate::engine::OpenError;
use crate::models::gguf::{GgufError, GgufHead, GgufModel, Vocabulary};
use crate::models::hub::{self, FetchScope, GgufFiles, HubError, HubOptions};
use crate::models::{FileSet, HeadError, ModelConfig};
use crate::planner::PlanError;

pub struct StoredModel {
    /// For a GGUF model, its first file.
    pub folder: PathBuf,
    pub settings: FileSet,
    pub config: ModelConfig,
    pub weights: Weights,
    pub gguf: Option<GgufExtras>,
}

/// What a GGUF model's files hold besides its configuration and its weights.
pub struct GgufExtras {
    pub vocabulary: Vocabulary,
    head: Result<Option<GgufHead>, GgufError>,
}

/// Fetches a model unless it cannot run, and returns the path of its first file.
pub fn fetch_gguf(files: GgufFiles) -> Result<PathBuf, HubError> {
    if !files.is_on_disk() {
        files.describe()?.vocabulary?;
    }
    let mut paths = files.fetch()?;
    GgufModel::open(&paths)?;
    Ok(paths.swap_remove(0))
}

impl StoredModel {
    /// What is not supported or fails `check` is refused before any weights are downloaded.
    pub fn fetch(
        name: &str,
        hub: &HubOptions,
        check: impl Fn(ModelConfig) -> Result<(), PlanError>,
    ) -> Result<Self, OpenError> {
        let Some(files) = GgufFiles::find(name, hub)? else {
            return Self::fetch_safetensors(name, hub, check, |config| config);
        };
        if !files.is_on_disk() {
            let model = files.describe()?;
            model.vocabulary.map_err(HubError::from)?;
            check(model.config)?;
        }
        let mut paths = files.fetch()?;
        let (model, checkpoint) = GgufModel::open(&paths).map_err(HubError::from)?;
        let vocabulary = model.vocabulary.map_err(HubError::from)?;
        Ok(Self {
            folder: paths.swap_remove(0),
            settings: FileSet::of_settings(Vec::new),
            config: model.config,
            weights: Weights::Checkpoint(checkpoint),
            gguf: Some(GgufExtras { vocabulary, head: model.head }),
        })
    }

    pub fn fetch_safetensors(
        name: &str,
        hub: &HubOptions,
        check: impl Fn(ModelConfig) -> Result<(), PlanError>,
        adapt: impl Fn(ModelConfig) -> ModelConfig,
    ) -> Result<Self, OpenError> {
        check(adapt(ModelConfig::load(&hub::fetch(name, FetchScope::Config, hub)?)?))?;

        let folder = hub::fetch(name, FetchScope::Model, hub)?;
        let listed = folder.clone();
        let settings = FileSet::of_settings(move || hub::settings_files(&listed));
        // Read it again, since the download may have brought another revision.
        let config = adapt(ModelConfig::load(&folder)?);
        let weights = Weights::Checkpoint(config.checkpoint(&folder)?);
        Ok(Self { folder, settings, config, weights, gguf: None })
    }

    pub fn take_prediction_head(&mut self) -> Result<Option<Drafter>, HeadError> {
        let Some(gguf) = &mut self.gguf else { return self.config.prediction_head(&self.folder) };
        let head = std::mem::replace(&mut gguf.head, Ok(None))?;
        Ok(head.map(|head| head.into_drafter(self.weights.files())))
    }
}
