//! The models that requests may name. A name is only ever looked up here.

mod served;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use axum::http::StatusCode;
use crynux_protocol::description::DType;

use self::served::{Offer, Opener};
pub use self::served::{Served, ServedPipeline};
use super::ServeOptions;
use crate::devices::Machine;
use crate::engine::{Engine, EngineMonitor, PlannedModel, Residency};
use crate::models::hub;
use crate::web::http::ApiError;
use crate::web::status::Board;

pub struct Catalog {
    opener: Opener,
    engine: EngineMonitor,
    /// In the order of `options.models`. One whose files have changed is replaced.
    offers: Mutex<Vec<Offer>>,
    /// The same models as Crynux tasks need them, where that is another dtype or other numerics.
    for_tasks: Mutex<Vec<Arc<Served>>>,
    /// Held while a model is opened again, which may take long.
    reopening: Mutex<()>,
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
    pub fn open(
        options: ServeOptions,
        machine: Machine,
        board: Board,
        engine: EngineMonitor,
    ) -> anyhow::Result<Self> {
        let opener = Opener { options, machine, board };
        let open = |name: &String| {
            let offer = hub::is_pipeline(name, &opener.options.hub)
                .map_err(anyhow::Error::from)
                .and_then(|is_pipeline| opener.offer(name, name, is_pipeline));
            offer.with_context(|| format!("cannot serve {name}"))
        };
        let offers = opener.options.models.iter().map(open).collect::<Result<Vec<_>, _>>()?.into();
        let (for_tasks, reopening) = Default::default();
        Ok(Self { opener, engine, offers, for_tasks, reopening })
    }

    /// Starts loading a model as its files now are, fetching any that the cache has lost.
    pub fn preload(&self, index: usize, engine: &Engine) -> anyhow::Result<()> {
        match self.renew(index, |_| self.opener.options.models[index].clone())? {
            Offer::Text(served) => engine.preload(&served.llm.model),
            Offer::Images(studio) => engine.preload(&studio.painter.model),
        }
        Ok(())
    }

    /// One that is loaded, or whose files are as they were, or that can be opened again.
    pub fn has_usable_model(&self) -> bool {
        let offers = lock(&self.offers).clone();
        let is_usable_as_it_is = |offer: &Offer| {
            offer.files().check().is_ok()
                || (!offer.is_pipeline()
                    && self.engine.residency(offer.planned()) != Residency::None)
        };
        offers.iter().any(is_usable_as_it_is)
            || (0..offers.len()).any(|index| self.renew(index, Offer::folder).is_ok())
    }

    pub fn index_of(&self, model: &Arc<PlannedModel>) -> Option<usize> {
        lock(&self.offers).iter().position(|offer| Arc::ptr_eq(offer.planned(), model))
    }

    /// Of a language model. It never blocks.
    pub fn context(&self, index: usize) -> Option<usize> {
        self.offer(index).into_text().map(|served| served.llm.model.plan().context)
    }

    pub fn find(&self, name: Option<&str>) -> Result<Arc<Served>, ApiError> {
        let index = self.choose(name, false)?;
        self.current(index)?.into_text().ok_or_else(|| of_another_kind(false))
    }

    pub fn find_studio(&self, name: Option<&str>) -> Result<Arc<ServedPipeline>, ApiError> {
        match self.current(self.choose(name, true)?)? {
            Offer::Images(studio) => Ok(studio),
            Offer::Text(_) => Err(of_another_kind(true)),
        }
    }

    /// As the stock worker runs it: under `reference`, in the task's dtype or else its own.
    pub fn find_for_task(&self, name: &str, dtype: Option<DType>) -> Result<Arc<Served>, ApiError> {
        let offered = self.offer(self.choose(Some(name), false)?).into_text();
        let offered = offered.ok_or_else(|| of_another_kind(false))?;
        let is_it = |served: &&Arc<Served>| {
            let (plan, llm) = (served.llm.model.plan(), &served.llm);
            served.name == offered.name
                && plan.numerics.matches_transformers()
                && plan.dtype == dtype.unwrap_or(llm.auto_dtype)
        };
        if is_it(&&offered)
            && let Some(current) = [self.find(Some(name))?].iter().find(is_it)
            // It is read only now, which fails if the files have changed under the loaded model.
            && current.stock.tokenizer().is_ok()
        {
            return Ok(current.clone());
        }
        let mut known = lock(&self.for_tasks);
        if let Some(served) = known.iter().find(is_it)
            && (served.llm.files.check().is_ok() || self.residency(served) == Residency::All)
        {
            return Ok(served.clone());
        }
        known.retain(|served| !is_it(&served));
        let opened = self.opener.for_tasks(&offered, dtype).map_err(|error| {
            match offered.llm.files.check() {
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

    /// A request may leave the name out where only one model is of the kind that it needs.
    fn choose(&self, name: Option<&str>, draws: bool) -> Result<usize, ApiError> {
        let offers = lock(&self.offers);
        let is_of_kind = |&index: &usize| offers[index].is_pipeline() == draws;
        let mut all = (0..offers.len()).filter(is_of_kind);
        let chosen = match name {
            Some(name) => Some(position(&self.opener.options.models, name)?).filter(is_of_kind),
            None => match (all.next(), all.next()) {
                (_, Some(_)) => return Err(ApiError::invalid("model", "is required")),
                (only, None) => only,
            },
        };
        chosen.ok_or_else(|| of_another_kind(draws))
    }

    /// A language model stays in use for as long as it is loaded, whatever becomes of its files.
    /// A pipeline reads its scheduler's settings for each task, and so cannot.
    fn current(&self, index: usize) -> Result<Offer, ApiError> {
        let offer = self.offer(index);
        let residency = match &offer {
            _ if offer.files().check().is_ok() => return Ok(offer),
            Offer::Text(served) => self.residency(served),
            Offer::Images(_) => Residency::None,
        };
        if residency == Residency::All {
            return Ok(offer);
        }
        // By its folder, so that a request starts no download.
        match self.renew(index, Offer::folder) {
            Err(_) if residency == Residency::Some => Ok(offer),
            renewed => renewed.map_err(|error| unavailable(&error)),
        }
    }

    /// Opens a model again if its files have changed.
    fn renew(&self, index: usize, source: impl FnOnce(&Offer) -> String) -> anyhow::Result<Offer> {
        let _alone = lock(&self.reopening);
        let (name, offer) = (&self.opener.options.models[index], self.offer(index));
        let Err(change) = offer.files().check() else { return Ok(offer) };
        let renewed = self.opener.offer(name, &source(&offer), offer.is_pipeline());
        let renewed = renewed.with_context(|| format!("cannot serve {name}"))?;
        tracing::warn!("{change}; serving {name} as its files are now");
        lock(&self.offers)[index] = renewed.clone();
        Ok(renewed)
    }

    fn offer(&self, index: usize) -> Offer {
        lock(&self.offers)[index].clone()
    }

    fn residency(&self, served: &Served) -> Residency {
        self.engine.residency(served.llm.model.planned())
    }
}

fn of_another_kind(should_draw: bool) -> ApiError {
    let why = match should_draw {
        true => "is a language model, which draws no images",
        false => "draws images; use /v1/images/generations",
    };
    ApiError::invalid("model", why)
}

fn unavailable(error: &anyhow::Error) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", format!("{error:#}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
