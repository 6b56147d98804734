//! The models that requests may name. A name is only ever looked up here.

mod names;
mod served;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use axum::http::StatusCode;

pub use self::names::ModelNames;
use self::served::{Opener, ServedModel, Sources};
pub use self::served::{ServedLlm, ServedPipeline};
use super::ServeOptions;
use super::params::Params;
use crate::crynux::task::ModelKey;
use crate::devices::Machine;
use crate::engine::{Engine, EngineMonitor, PlannedModel, Residency};
use crate::models::hub;
use crate::web::http::{ApiError, RequestLog};
use crate::web::status::StatusTracker;

pub struct Catalog {
    opener: Opener,
    names: ModelNames,
    engine: EngineMonitor,
    /// In the order of `names`. One whose files have changed is replaced.
    models: Mutex<Vec<ServedModel>>,
    /// The same models as Crynux tasks need them, where that is another dtype or other arithmetic.
    for_tasks: Mutex<Vec<Arc<ServedLlm>>>,
    /// Held while a model is opened again, which may take long.
    reopening: Mutex<()>,
}

impl Catalog {
    /// Fetches, plans and checks every model, so that none can fail its first request.
    pub fn open(
        names: ModelNames,
        options: ServeOptions,
        machine: Machine,
        tracker: StatusTracker,
        engine: EngineMonitor,
    ) -> anyhow::Result<Self> {
        let opener = Opener { options, machine, tracker };
        // `--draft` is for the first language model.
        let mut draft = opener.options.plan.draft.clone();
        let open = |index| {
            let source = names.source(index);
            let model = hub::is_pipeline(source, &opener.options.hub)
                .map_err(anyhow::Error::from)
                .and_then(|is_pipeline| {
                    let draft = draft.take_if(|_| !is_pipeline);
                    let sources = Sources { model: source.into(), draft };
                    opener.open(names.name(index), sources, is_pipeline)
                });
            model.with_context(|| format!("cannot serve {source}"))
        };
        let models = (0..names.count()).map(open).collect::<Result<Vec<_>, _>>()?;
        // Beside a language model, a pipeline leaves these options to it.
        if models.iter().all(ServedModel::is_pipeline) {
            opener.options.plan.check_for_images()?;
        }
        let (for_tasks, reopening) = Default::default();
        Ok(Self { opener, names, engine, models: models.into(), for_tasks, reopening })
    }

    /// Starts loading a model as its files now are, fetching any that the cache has lost.
    pub fn preload(&self, index: usize, engine: &Engine) -> anyhow::Result<()> {
        let names = |model: &ServedModel| Sources {
            model: self.names.source(index).into(),
            draft: model.folders().draft.and(self.opener.options.plan.draft.clone()),
        };
        match self.reopen_if_changed(index, names)? {
            ServedModel::Llm(served) => engine.preload(&served.llm.model),
            ServedModel::Pipeline(pipeline) => engine.preload(&pipeline.image_model.model),
        }
        Ok(())
    }

    /// Whether any model is loaded, or has unchanged files, or can be opened again.
    pub fn has_usable_model(&self) -> bool {
        let models = lock(&self.models).clone();
        let is_usable = |model: &ServedModel| {
            model.files().check().is_ok()
                || (!model.is_pipeline()
                    && self.engine.residency(model.planned()) != Residency::None)
        };
        models.iter().any(is_usable)
            || (0..models.len())
                .any(|index| self.reopen_if_changed(index, ServedModel::folders).is_ok())
    }

    pub fn index_of(&self, planned: &Arc<PlannedModel>) -> Option<usize> {
        lock(&self.models).iter().position(|model| Arc::ptr_eq(model.planned(), planned))
    }

    /// A language model's context length. It never blocks.
    pub fn context(&self, index: usize) -> Option<usize> {
        self.model(index).into_llm().map(|served| served.llm.model.plan().context)
    }

    /// The language model that a request's `model` names.
    pub fn find_requested(
        &self,
        params: &mut Params,
        log: &RequestLog,
    ) -> Result<Arc<ServedLlm>, ApiError> {
        self.current_llm(self.choose(params, false, log)?)
    }

    fn current_llm(&self, index: usize) -> Result<Arc<ServedLlm>, ApiError> {
        self.current(index)?.into_llm().ok_or_else(|| wrong_kind(false))
    }

    pub fn find_pipeline(
        &self,
        params: &mut Params,
        log: &RequestLog,
    ) -> Result<Arc<ServedPipeline>, ApiError> {
        match self.current(self.choose(params, true, log)?)? {
            ServedModel::Pipeline(pipeline) => Ok(pipeline),
            ServedModel::Llm(_) => Err(wrong_kind(true)),
        }
    }

    /// Finds a model as the stock worker runs it: under `reference` with its release's arithmetic,
    /// in the task's dtype or else its own, and quantised as the task says. The key's revision is not
    /// looked at.
    pub fn find_for_task(&self, key: &ModelKey) -> Result<Arc<ServedLlm>, ApiError> {
        let index = self.names.position_of_source(&key.name)?;
        let configured = self.model(index).into_llm();
        let configured = configured.ok_or_else(|| wrong_kind(false))?;
        if configured.llm.is_gguf() {
            return Err(ApiError::invalid("model", "is a GGUF model, which a task cannot use"));
        }
        let is_match = |served: &&Arc<ServedLlm>| {
            let (plan, llm) = (served.llm.model.plan(), &served.llm);
            served.name == configured.name
                && plan.numerics.matches_transformers()
                && llm.transformers == key.release.transformers
                && plan.dtype == key.dtype.unwrap_or(llm.auto_dtype)
                && served.stock.quantization == key.quantization
        };
        if is_match(&&configured)
            && let Some(current) = [self.current_llm(index)?].iter().find(is_match)
            // This tokenizer is read only now, which fails if the files have changed under the
            // loaded model.
            && current.stock.tokenizer().is_ok()
        {
            return Ok(current.clone());
        }
        let mut known = lock(&self.for_tasks);
        if let Some(served) = known.iter().find(is_match)
            && (served.llm.files.check().is_ok() || self.residency(served) == Residency::All)
        {
            return Ok(served.clone());
        }
        // There are hundreds of ways to quantise a model, and each would keep a tokenizer.
        let both_quantized = |served: &ServedLlm| {
            served.name == configured.name
                && served.stock.quantization.and(key.quantization).is_some()
        };
        known.retain(|served| !is_match(&served) && !both_quantized(served));
        let opened =
            self.opener.open_for_tasks(&configured, key).map_err(|error| {
                match configured.llm.files.check() {
                    Ok(()) => {
                        let why = format!("cannot run as the stock worker would run it: {error:#}");
                        ApiError::invalid("model", why)
                    }
                    Err(_) => unavailable(&error),
                }
            })?;
        known.push(opened.clone());
        Ok(opened)
    }

    /// Where only one model is of the kind that a request needs, an unknown name or none reaches it.
    /// Many clients send a name of their own.
    fn choose(
        &self,
        params: &mut Params,
        wants_pipeline: bool,
        log: &RequestLog,
    ) -> Result<usize, ApiError> {
        let named = match params.optional::<String>("model", "a string")? {
            Some(name) => self.names.position(&name),
            None => Err(ApiError::invalid("model", "is required")),
        };
        let models = lock(&self.models);
        let is_of_kind = |&index: &usize| models[index].is_pipeline() == wants_pipeline;
        let mut all = (0..models.len()).filter(is_of_kind);
        let chosen = match (named, all.next(), all.next()) {
            (Ok(index), ..) => Some(index).filter(is_of_kind),
            (Err(error), _, Some(_)) => return Err(error),
            (Err(_), only, None) => only,
        };
        chosen
            .inspect(|&index| log.add(self.names.name(index)))
            .ok_or_else(|| wrong_kind(wants_pipeline))
    }

    /// A language model stays in use for as long as it is loaded, whatever becomes of its files.
    /// A pipeline reads its scheduler's settings for each task, and so cannot.
    fn current(&self, index: usize) -> Result<ServedModel, ApiError> {
        let model = self.model(index);
        let residency = match &model {
            _ if model.files().check().is_ok() => return Ok(model),
            ServedModel::Llm(served) => self.residency(served),
            ServedModel::Pipeline(_) => Residency::None,
        };
        if residency == Residency::All {
            return Ok(model);
        }
        // Reopen it by its folder, so that a request starts no download.
        match self.reopen_if_changed(index, ServedModel::folders) {
            Err(_) if residency == Residency::Some => Ok(model),
            reopened => reopened.map_err(|error| unavailable(&error)),
        }
    }

    /// Opens a model again if its files have changed.
    fn reopen_if_changed(
        &self,
        index: usize,
        sources: impl FnOnce(&ServedModel) -> Sources,
    ) -> anyhow::Result<ServedModel> {
        let _guard = lock(&self.reopening);
        let (name, model) = (self.names.name(index), self.model(index));
        let Err(change) = model.files().check() else { return Ok(model) };
        let reopened = self.opener.open(name, sources(&model), model.is_pipeline());
        let reopened = reopened.with_context(|| format!("cannot serve {name}"))?;
        tracing::warn!("{change}; serving {name} as its files are now");
        lock(&self.models)[index] = reopened.clone();
        Ok(reopened)
    }

    fn model(&self, index: usize) -> ServedModel {
        lock(&self.models)[index].clone()
    }

    fn residency(&self, served: &ServedLlm) -> Residency {
        self.engine.residency(served.llm.model.planned())
    }
}

fn wrong_kind(wants_pipeline: bool) -> ApiError {
    let why = match wants_pipeline {
        true => "is a language model, which generates no images",
        false => "generates images; use /v1/images/generations",
    };
    ApiError::invalid("model", why)
}

fn unavailable(error: &anyhow::Error) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", format!("{error:#}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
