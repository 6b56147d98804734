//! Finds a model's drafter: the model that `--draft` names, or else its own prediction head.

use std::fmt::Display;
use std::path::PathBuf;

use crynux_protocol::description::{DType, Description, Part};
use crynux_protocol::draft::{Drafter, Speculation};
use crynux_protocol::weights::Weights;

use super::outline::{Outline, check_fit};
use super::same_tokens::check_same_tokens;
use super::stored::StoredModel;
use crate::devices::Machine;
use crate::engine::OpenError;
use crate::models::hub::{FetchScope, HubOptions};
use crate::models::{FileSet, HeadError};
use crate::planner::{self, PlanError, PlanOptions};

/// The model that `--draft` names.
pub struct DraftModel<'a> {
    name: &'a str,
    hub: HubOptions,
}

pub struct StoredDrafter {
    stored: Drafter,
    pub files: FileSet,
    /// A draft model's folder, or its first GGUF file.
    pub folder: Option<PathBuf>,
}

/// The drafter that `model` would be planned with. It fetches neither weights nor tokenizers, and
/// compares the tokens only if both tokenizers are here.
pub fn describe_drafter(
    model: &mut Outline,
    options: &PlanOptions,
    hub: &HubOptions,
) -> Result<Option<Description>, OpenError> {
    let stored = match DraftModel::named_by(options, hub) {
        Some(draft) => {
            let outline = draft.outline(FetchScope::Config)?;
            if let (Ok(own), Ok(drafts)) = (model.tokenizer(), outline.tokenizer()) {
                check_same_tokens(&own, &drafts).map_err(|error| draft.error(error))?;
            }
            draft.warn_if_large(&outline.config.description, &model.config.description);
            Some(outline.config.description)
        }
        None if wants_head(&model.config.description, options) => {
            or_warn(model.take_prediction_head())
        }
        None => None,
    };
    Ok(stored.map(|stored| planner::as_drafter(stored, options)))
}

impl<'a> DraftModel<'a> {
    fn named_by(options: &'a PlanOptions, hub: &HubOptions) -> Option<Self> {
        // `--revision` is the model's.
        let hub = HubOptions { revision: None, ..hub.clone() };
        options.draft.as_deref().map(|name| Self { name, hub })
    }

    /// Refuses one that cannot draft for `model`, before the weights of either are downloaded.
    pub fn check(
        model: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &'a PlanOptions,
        hub: &HubOptions,
    ) -> Result<Option<Self>, OpenError> {
        let Some(draft) = Self::named_by(options, hub) else { return Ok(None) };
        let model = Outline::read(model, FetchScope::Tokenizer, hub)?;
        options.for_model(&model.config.description).map_err(PlanError::from)?;
        let outline = draft.outline(FetchScope::Tokenizer)?;
        let [own, drafts] =
            [&model, &outline].map(|it| it.tokenizer().map_err(|it| draft.error(it)));
        check_same_tokens(&own?, &drafts?).map_err(|error| draft.error(error))?;
        draft.warn_if_large(&outline.config.description, &model.config.description);
        let drafter = planner::as_drafter(outline.config.description, options);
        check_fit(model.config, Some(&drafter), dtype, machine, options)?;
        Ok(Some(draft))
    }

    pub fn fetch(self) -> Result<StoredDrafter, OpenError> {
        let StoredModel { folder, settings, config, mut weights, .. } =
            StoredModel::fetch(self.name, &self.hub, |_| Ok(())).map_err(|it| self.error(it))?;
        if let Weights::Checkpoint(checkpoint) = &mut weights {
            checkpoint.tensors.retain(|id, _| id.part != Part::Vision);
            checkpoint.encoded.retain(|id, _| id.part != Part::Vision);
        }
        let files = settings.with_weights(&weights);
        let stored = Drafter { description: config.description, weights };
        Ok(StoredDrafter { stored, files, folder: Some(folder) })
    }

    fn warn_if_large(&self, drafter: &Description, model: &Description) {
        if drafter.parameters() > model.parameters() {
            tracing::warn!("--draft {} is larger than the model that it drafts for", self.name);
        }
    }

    fn outline(&self, scope: FetchScope) -> Result<Outline, OpenError> {
        Outline::read(self.name, scope, &self.hub).map_err(|error| self.error(error))
    }

    fn error(&self, cause: impl Display) -> OpenError {
        OpenError::Draft { name: self.name.into(), cause: cause.to_string() }
    }
}

impl StoredDrafter {
    /// The model's prediction head, if it has a usable one and the options speculate.
    pub fn head_of(model: &mut StoredModel, options: &PlanOptions) -> Option<Self> {
        let is_wanted = wants_head(&model.config.description, options);
        let stored = is_wanted.then(|| or_warn(model.take_prediction_head()))??;
        let files = FileSet::of_settings(Vec::new).with_weights(&stored.weights);
        Some(Self { stored, files, folder: None })
    }

    pub fn into_drafter(self, options: &PlanOptions) -> Drafter {
        let Drafter { description, weights } = self.stored;
        Drafter { description: planner::as_drafter(description, options), weights }
    }
}

fn wants_head(model: &Description, options: &PlanOptions) -> bool {
    options.for_model(model).is_ok_and(|options| options.speculation() != Speculation::Off)
}

fn or_warn<T>(head: Result<Option<T>, HeadError>) -> Option<T> {
    let warn = |error: &_| tracing::warn!("the model runs without its prediction head: {error}");
    head.inspect_err(warn).ok().flatten()
}
