//! The models that requests may name. A name is only ever looked up here.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, anyhow};
use axum::http::StatusCode;
use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics};
use sha2::{Digest, Sha256};

use super::ServeOptions;
use crate::devices::Machine;
use crate::engine::Engine;
use crate::host::Transport;
use crate::http::ApiError;
use crate::llm::Llm;
use crate::status::Board;
use crate::verify;

pub struct Catalog {
    options: ServeOptions,
    /// As it was with nothing loaded.
    machine: Machine,
    board: Board,
    /// In the order of `options.models`.
    served: Vec<Arc<Served>>,
    /// The same models in the other dtypes that Crynux tasks have asked for.
    retyped: Mutex<Vec<Arc<Served>>>,
}

pub struct Served {
    pub name: String,
    pub llm: Llm,
    identity: String,
}

/// The name's place among `models`. The Crynux network writes names in lower case.
pub fn position(models: &[String], name: &str) -> Result<usize, ApiError> {
    let exact = models.iter().position(|model| model == name);
    exact.or_else(|| models.iter().position(|model| model.eq_ignore_ascii_case(name))).ok_or_else(
        || {
            let why = format!("that model is not served here; use {}", models.join(" or "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", why).about("model")
        },
    )
}

impl Catalog {
    /// Fetches, plans and checks every model, so that none can fail its first request.
    pub fn open(options: ServeOptions, machine: Machine, board: Board) -> anyhow::Result<Self> {
        let mut catalog =
            Self { options, machine, board, served: vec![], retyped: Mutex::default() };
        for name in &catalog.options.models {
            let served = catalog.open_one(name, name, catalog.options.dtype)?;
            let plan = served.llm.model.plan();
            tracing::info!(
                "{name}: {} {} numerics, {}: {}",
                plan.dtype,
                plan.numerics,
                plan.mode,
                plan.reason
            );
            catalog.served.push(served);
        }
        Ok(catalog)
    }

    fn open_one(
        &self,
        name: &str,
        source: &str,
        dtype: Option<DType>,
    ) -> anyhow::Result<Arc<Served>> {
        let ServeOptions { plan, hub, engine, .. } = &self.options;
        let open = || {
            let llm = Llm::open(source, dtype, &self.machine, plan, hub)?;
            llm.tokenizer().map_err(|error| anyhow!(error.detail))?;
            let surroundings = verify::surroundings(&llm, &self.machine, engine)?;
            let identity = format!("{} {surroundings:?}", llm.model.plan().fingerprint);
            self.board.name_model(&llm.model, name);
            anyhow::Ok(Arc::new(Served { name: name.into(), llm, identity }))
        };
        open().with_context(|| format!("cannot serve {name}"))
    }

    pub fn first(&self) -> &Served {
        &self.served[0]
    }

    /// A request may leave the name out where there is no choice.
    pub fn find(&self, name: Option<&str>) -> Result<Arc<Served>, ApiError> {
        let index = match name {
            Some(name) => position(&self.options.models, name)?,
            None if self.served.len() == 1 => 0,
            None => return Err(ApiError::invalid("model", "is required")),
        };
        Ok(self.served[index].clone())
    }

    pub fn in_dtype(&self, served: Arc<Served>, dtype: DType) -> Result<Arc<Served>, ApiError> {
        let mut retyped = self.retyped.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it =
            |it: &&Arc<Served>| it.name == served.name && it.llm.model.plan().dtype == dtype;
        if let Some(known) = retyped.iter().chain([&served]).find(is_it) {
            return Ok(known.clone());
        }
        // By its folder, so that the hub is not asked.
        let opened =
            self.open_one(&served.name, &served.llm.folder().to_string_lossy(), Some(dtype));
        let opened =
            opened.map_err(|error| ApiError::invalid("dtype", format!("fails: {error:#}")))?;
        retyped.push(opened.clone());
        Ok(opened)
    }
}

impl Served {
    /// OpenAI's `system_fingerprint`. It may wait for the engine.
    pub fn fingerprint(&self, engine: &Engine) -> String {
        let plan = self.llm.model.plan();
        let mut hash = Sha256::new_with_prefix(&self.identity);
        // Only sums across ranks follow the rings that a fallback transport changes.
        if (plan.numerics, plan.mode) == (Numerics::Reference, Mode::TensorParallel) {
            let transport = engine.status().map_or(Transport::default(), |it| it.transport);
            hash.update(format!("{transport:?}"));
        }
        format!("fp_{:.16x}", hash.finalize())
    }
}
