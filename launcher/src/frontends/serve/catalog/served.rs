//! One model as it is served, and how it is opened.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use axum::http::StatusCode;
use crynux_protocol::plan::{CacheDType, Numerics, Plan};
use sha2::{Digest, Sha256};

use crate::crynux::task::{ModelKey, StockLlm};
use crate::crynux::verify;
use crate::devices::Machine;
use crate::engine::{Engine, PlannedModel};
use crate::frontends::serve::ServeOptions;
use crate::imagegen::{ImageModel, PipelineConfig, PipelineDefaults, PipelineSpec};
use crate::models::FileSet;
use crate::planner::PlanOptions;
use crate::text::llm::Llm;
use crate::web::http::ApiError;
use crate::web::status::StatusTracker;

#[derive(Clone)]
pub(super) enum ServedModel {
    Llm(Arc<ServedLlm>),
    Pipeline(Arc<ServedPipeline>),
}

/// An image pipeline that is served.
pub struct ServedPipeline {
    pub name: String,
    pub image_model: ImageModel,
    pub defaults: PipelineDefaults,
}

pub struct ServedLlm {
    pub name: String,
    pub llm: Arc<Llm>,
    /// The same model for `/v1/tasks`.
    pub stock: StockLlm,
    /// What the model's results depend on, as the input of its fingerprint.
    identity: String,
    /// The branch, tag or commit that it was opened by.
    revision: String,
}

pub(super) struct Opener {
    pub options: ServeOptions,
    /// The machine as it was with nothing loaded.
    pub machine: Machine,
    pub tracker: StatusTracker,
}

/// A model and its draft model: their names, or the folders that those have led to.
pub(super) struct Sources {
    pub model: String,
    pub draft: Option<String>,
}

impl Opener {
    pub fn open(&self, name: &str, sources: Sources, is_pipeline: bool) -> Result<ServedModel> {
        let ServeOptions { dtype, plan, hub, .. } = &self.options;
        let (source, plan) =
            (&sources.model, &PlanOptions { draft: sources.draft, ..plan.clone() });
        let model = if is_pipeline {
            ServedModel::Pipeline(self.open_pipeline(name, source)?.into())
        } else {
            let served = self.serve_llm(
                name,
                StockLlm::new(Llm::open(source, *dtype, &self.machine, plan, hub)?),
            )?;
            // Read the tokenizer now, since the files may be gone by the first request.
            served.llm.chat_encoder()?;
            ServedModel::Llm(served)
        };
        let Plan { dtype, numerics, mode, reason, .. } = &model.planned().deployment.plan;
        tracing::info!("{name}: {dtype} {numerics} numerics, {mode}: {reason}");
        if let ServedModel::Llm(served) = &model {
            served.llm.model.log_drafter();
        }
        Ok(model)
    }

    pub fn open_for_tasks(&self, configured: &ServedLlm, key: &ModelKey) -> Result<Arc<ServedLlm>> {
        let plan = PlanOptions {
            numerics: Some(Numerics::Reference),
            quantize: None,
            draft: None,
            kv_cache: CacheDType::Model,
            is_for_tasks: true,
            ..self.options.plan.clone()
        };
        // Open it by its folder, so that the hub is not asked.
        let name = configured.llm.folder().to_string_lossy().into();
        let key = ModelKey { name, revision: None, ..*key };
        verify::check_libraries(&key, &self.machine, &self.options.engine)?;
        let stock = StockLlm::open(&key, &self.machine, &plan, &self.options.hub)?;
        self.serve_llm(&configured.name, stock)
    }

    fn serve_llm(&self, name: &str, stock: StockLlm) -> Result<Arc<ServedLlm>> {
        let ServeOptions { hub, engine, .. } = &self.options;
        let llm = stock.base.clone();
        let environment = verify::environment_identity(&llm, &self.machine, engine)?;
        let identity = format!("{} {environment:?}", llm.model.plan().fingerprint);
        self.tracker.name_model(&llm.model, name);
        Ok(Arc::new(ServedLlm {
            name: name.into(),
            stock,
            llm,
            identity,
            revision: hub.revision.clone().unwrap_or("main".into()),
        }))
    }

    fn open_pipeline(&self, name: &str, source: &str) -> Result<ServedPipeline> {
        let ServeOptions { dtype, plan, hub, .. } = &self.options;
        let config =
            PipelineConfig::fetch(&PipelineSpec::new(source, *dtype, self.machine.is_cuda()), hub)?;
        let defaults = config.defaults();
        let image_model = ImageModel::open(&config, defaults.size, &self.machine, plan, hub)?;
        image_model.prompt_encoder()?;
        self.tracker.name_model(&image_model.model, name);
        self.tracker.offer_images(name);
        Ok(ServedPipeline { name: name.into(), image_model, defaults })
    }
}

impl ServedModel {
    pub fn is_pipeline(&self) -> bool {
        matches!(self, Self::Pipeline(_))
    }

    pub fn into_llm(self) -> Option<Arc<ServedLlm>> {
        match self {
            Self::Llm(served) => Some(served),
            Self::Pipeline(_) => None,
        }
    }

    pub fn planned(&self) -> &Arc<PlannedModel> {
        match self {
            Self::Llm(served) => served.llm.model.planned(),
            Self::Pipeline(pipeline) => pipeline.image_model.model.planned(),
        }
    }

    pub fn files(&self) -> &FileSet {
        match self {
            Self::Llm(served) => &served.llm.files,
            Self::Pipeline(pipeline) => &pipeline.image_model.files,
        }
    }

    pub fn folders(&self) -> Sources {
        let (model, draft) = match self {
            Self::Llm(served) => (served.llm.folder(), served.llm.draft_folder.as_deref()),
            Self::Pipeline(pipeline) => (&*pipeline.image_model.config.sources.base, None),
        };
        let text = |folder: &Path| folder.to_string_lossy().into_owned();
        Sources { model: text(model), draft: draft.map(text) }
    }
}

impl ServedLlm {
    /// A request may say which commit it expects, but cannot choose one.
    pub fn check_revision(&self, revision: Option<&str>) -> Result<(), ApiError> {
        let folder = self.llm.folder();
        let is_cached = folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
        let commit = folder.file_name().and_then(|name| name.to_str()).filter(|_| is_cached);
        if revision.is_none_or(|revision| revision == self.revision || Some(revision) == commit) {
            return Ok(());
        }
        let other = commit.filter(|commit| *commit != self.revision);
        let or_commit = other.map(|commit| format!(" or {commit}")).unwrap_or_default();
        let why = format!("that revision is not served here; use {}{or_commit}", self.revision);
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", why).about("revision"))
    }

    /// OpenAI's `system_fingerprint`. It may wait for the engine.
    pub fn fingerprint(&self, engine: &Engine) -> String {
        let plan = self.llm.model.plan();
        let mut hash = Sha256::new_with_prefix(&self.identity);
        if plan.all_reduces() && engine.status().is_ok_and(|it| it.nccl.may_reorder_sums(plan)) {
            hash.update("without peer access");
        }
        format!("fp_{:.16x}", hash.finalize())
    }
}
