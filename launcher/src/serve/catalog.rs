//! The models that requests may name. A name is only ever looked up here.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, anyhow};
use axum::http::StatusCode;
use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics};
use sha2::{Digest, Sha256};

use super::ServeOptions;
use crate::crynux::image_task::Recipe;
use crate::devices::Machine;
use crate::engine::Engine;
use crate::host::Transport;
use crate::http::ApiError;
use crate::llm::Llm;
use crate::painter::{Habits, Outline, Painter};
use crate::status::Board;
use crate::{hub, verify};

pub struct Catalog {
    options: ServeOptions,
    /// As it was with nothing loaded.
    machine: Machine,
    board: Board,
    /// In the order of `options.models`.
    offers: Vec<Offer>,
    /// The same models in the other dtypes that Crynux tasks have asked for.
    retyped: Mutex<Vec<Arc<Served>>>,
}

enum Offer {
    Text(Arc<Served>),
    Images(Box<Studio>),
}

/// An image pipeline that is served.
pub struct Studio {
    pub name: String,
    pub painter: Painter,
    pub habits: Habits,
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
            Self { options, machine, board, offers: vec![], retyped: Mutex::default() };
        for name in &catalog.options.models {
            let cannot_serve = || format!("cannot serve {name}");
            let offer =
                if hub::is_pipeline(name, &catalog.options.hub).with_context(cannot_serve)? {
                    Offer::Images(catalog.open_studio(name).with_context(cannot_serve)?.into())
                } else {
                    Offer::Text(catalog.open_one(name, name, catalog.options.dtype)?)
                };
            let plan = match &offer {
                Offer::Text(served) => served.llm.model.plan(),
                Offer::Images(studio) => studio.painter.model.plan(),
            };
            tracing::info!(
                "{name}: {} {} numerics, {}: {}",
                plan.dtype,
                plan.numerics,
                plan.mode,
                plan.reason
            );
            catalog.offers.push(offer);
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

    fn open_studio(&self, name: &str) -> anyhow::Result<Studio> {
        let ServeOptions { dtype, plan, hub, .. } = &self.options;
        let outline = Outline::fetch(&Recipe::plain(name, *dtype, self.machine.is_cuda()), hub)?;
        let habits = outline.habits();
        let painter = Painter::open(&outline, habits.size, &self.machine, plan, hub)?;
        painter.prompter().map_err(|error| anyhow!(error.detail))?;
        self.board.name_model(&painter.model, name);
        self.board.offer_images(name);
        Ok(Studio { name: name.into(), painter, habits })
    }

    pub fn preload_first(&self, engine: &Engine) {
        match &self.offers[0] {
            Offer::Text(served) => engine.preload(&served.llm.model),
            Offer::Images(studio) => engine.preload(&studio.painter.model),
        }
    }

    pub fn find(&self, name: Option<&str>) -> Result<Arc<Served>, ApiError> {
        self.choose(name, "draws images; use /v1/images/generations", |offer| match offer {
            Offer::Text(served) => Some(served.clone()),
            Offer::Images(_) => None,
        })
    }

    pub fn find_studio(&self, name: Option<&str>) -> Result<&Studio, ApiError> {
        self.choose(name, "is a language model, which draws no images", |offer| match offer {
            Offer::Images(studio) => Some(&**studio),
            Offer::Text(_) => None,
        })
    }

    /// A request may leave the name out where only one model is of the kind that it needs.
    fn choose<'a, T>(
        &'a self,
        name: Option<&str>,
        otherwise: &str,
        of_kind: impl Fn(&'a Offer) -> Option<T>,
    ) -> Result<T, ApiError> {
        let mut all = self.offers.iter().filter_map(&of_kind);
        let chosen = match name {
            Some(name) => of_kind(&self.offers[position(&self.options.models, name)?]),
            None => match (all.next(), all.next()) {
                (_, Some(_)) => return Err(ApiError::invalid("model", "is required")),
                (only, None) => only,
            },
        };
        chosen.ok_or_else(|| ApiError::invalid("model", otherwise))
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
