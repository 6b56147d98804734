//! One model as it is served, and how it is opened.

use std::sync::Arc;

use anyhow::Result;
use crynux_protocol::description::DType;
use crynux_protocol::plan::{Numerics, Plan};
use sha2::{Digest, Sha256};

use crate::crynux::task::StockLlm;
use crate::crynux::verify;
use crate::devices::Machine;
use crate::engine::{Engine, PlannedModel};
use crate::frontends::serve::ServeOptions;
use crate::imagegen::{ImageModel, PipelineConfig, PipelineDefaults, PipelineSpec};
use crate::models::FileSet;
use crate::planner::PlanOptions;
use crate::ranks::host::Transport;
use crate::text::llm::Llm;
use crate::web::status::Board;

#[derive(Clone)]
pub(super) enum Offer {
    Text(Arc<Served>),
    Images(Arc<ServedPipeline>),
}

/// An image pipeline that is served.
pub struct ServedPipeline {
    pub name: String,
    pub painter: ImageModel,
    pub habits: PipelineDefaults,
}

pub struct Served {
    pub name: String,
    pub llm: Arc<Llm>,
    /// The same model for `/v1/tasks`.
    pub stock: StockLlm,
    identity: String,
}

pub(super) struct Opener {
    pub options: ServeOptions,
    /// As it was with nothing loaded.
    pub machine: Machine,
    pub board: Board,
}

impl Opener {
    /// `source` is the name, or the folder that it has led to.
    pub fn offer(&self, name: &str, source: &str, is_pipeline: bool) -> Result<Offer> {
        let ServeOptions { dtype, plan, .. } = &self.options;
        let offer = if is_pipeline {
            Offer::Images(self.studio(name, source)?.into())
        } else {
            let served = self.served(name, source, *dtype, plan)?;
            // Now, since the files may be gone by the first request.
            served.llm.chat_encoder()?;
            Offer::Text(served)
        };
        let Plan { dtype, numerics, mode, reason, .. } = &offer.planned().deployment.plan;
        tracing::info!("{name}: {dtype} {numerics} numerics, {mode}: {reason}");
        Ok(offer)
    }

    pub fn for_tasks(&self, offered: &Served, dtype: Option<DType>) -> Result<Arc<Served>> {
        let plan = PlanOptions { numerics: Some(Numerics::Reference), ..self.options.plan.clone() };
        // By its folder, so that the hub is not asked.
        self.served(&offered.name, &offered.llm.folder().to_string_lossy(), dtype, &plan)
    }

    fn served(
        &self,
        name: &str,
        source: &str,
        dtype: Option<DType>,
        plan: &PlanOptions,
    ) -> Result<Arc<Served>> {
        let ServeOptions { hub, engine, .. } = &self.options;
        let llm = Arc::new(Llm::open(source, dtype, &self.machine, plan, hub)?);
        let surroundings = verify::surroundings(&llm, &self.machine, engine)?;
        let identity = format!("{} {surroundings:?}", llm.model.plan().fingerprint);
        self.board.name_model(&llm.model, name);
        Ok(Arc::new(Served { name: name.into(), stock: StockLlm::new(llm.clone()), llm, identity }))
    }

    fn studio(&self, name: &str, source: &str) -> Result<ServedPipeline> {
        let ServeOptions { dtype, plan, hub, .. } = &self.options;
        let outline =
            PipelineConfig::fetch(&PipelineSpec::new(source, *dtype, self.machine.is_cuda()), hub)?;
        let habits = outline.habits();
        let painter = ImageModel::open(&outline, habits.size, &self.machine, plan, hub)?;
        painter.prompter()?;
        self.board.name_model(&painter.model, name);
        self.board.offer_images(name);
        Ok(ServedPipeline { name: name.into(), painter, habits })
    }
}

impl Offer {
    pub fn is_pipeline(&self) -> bool {
        matches!(self, Self::Images(_))
    }

    pub fn into_text(self) -> Option<Arc<Served>> {
        match self {
            Self::Text(served) => Some(served),
            Self::Images(_) => None,
        }
    }

    pub fn planned(&self) -> &Arc<PlannedModel> {
        match self {
            Self::Text(served) => served.llm.model.planned(),
            Self::Images(studio) => studio.painter.model.planned(),
        }
    }

    pub fn files(&self) -> &FileSet {
        match self {
            Self::Text(served) => &served.llm.files,
            Self::Images(studio) => &studio.painter.files,
        }
    }

    pub fn folder(&self) -> String {
        let folder = match self {
            Self::Text(served) => served.llm.folder(),
            Self::Images(studio) => &studio.painter.outline.sources.base,
        };
        folder.to_string_lossy().into_owned()
    }
}

impl Served {
    /// OpenAI's `system_fingerprint`. It may wait for the engine.
    pub fn fingerprint(&self, engine: &Engine) -> String {
        let plan = self.llm.model.plan();
        let mut hash = Sha256::new_with_prefix(&self.identity);
        // Only sums across ranks follow the rings that a fallback transport changes.
        if plan.all_reduces() {
            let transport = engine.status().map_or(Transport::default(), |it| it.transport);
            hash.update(format!("{transport:?}"));
        }
        format!("fp_{:.16x}", hash.finalize())
    }
}
