//! Starting, draining and halting.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use super::ServeOptions;
use super::admission::queue::Gate;
use super::catalog::Catalog;
use super::reload::keep_a_model_loaded;
use super::routes::{self, Service};
use crate::engine::{Engine, EngineDevices};
use crate::ranks::cluster;
use crate::ranks::supervisor::{Halt, Phase};
use crate::util::process;
use crate::util::units;
use crate::web::http::{Access, Server};
use crate::web::status::{self, Board};

/// For the last answers and errors to reach their clients.
const FAREWELL: Duration = Duration::from_secs(1);

/// Returns only if the engine halts. Probes and the page are answered once the site is open,
/// while the models are still being fetched.
pub fn serve(
    address: &str,
    access: &Access,
    mut options: ServeOptions,
    open_site: impl FnOnce() -> anyhow::Result<EngineDevices>,
) -> anyhow::Result<Halt> {
    let mut seen = BTreeSet::new();
    options.models.iter_mut().for_each(|name| *name = name.trim().into());
    options.models.retain(|name| !name.is_empty() && seen.insert(name.clone()));
    anyhow::ensure!(!options.models.is_empty(), "--model names no model");

    let server = Server::bind(address, access)?;
    let (observer, site) = (options.trace.start()?, open_site()?);
    let machine = site.machine.clone();
    let engine = Engine::start(site, &options.engine);
    engine.observe(observer);
    let board = Board::new(&options.devices, &options.plan, Some(&machine), options.models.clone());
    board.watch(&engine);
    let service = Arc::new(Service {
        gate: Gate::new(options.limits.max_queue),
        catalog: SetOnce::new(),
        limits: options.limits,
        models: options.models.clone(),
        started: chrono::Utc::now().timestamp(),
        board: board.clone(),
        engine,
    });
    let router = routes::api(service.clone()).merge(status::routes(board.clone()));
    let running = Arc::new(Mutex::new(Some(server.spawn(router))));
    // Both a drain and a halt may come here, and the second must wait for the first.
    let close = move |patience| {
        let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
        running.take().into_iter().for_each(|running| running.close(patience));
    };
    process::drain_on_sigterm({
        let (service, close) = (service.clone(), close.clone());
        move || {
            close(drain(&service));
            // The main thread is then on its way out, with the halt's exit code.
            while service.engine.status().is_ok_and(|status| status.phase == Phase::Halted) {
                std::thread::park();
            }
        }
    });

    let catalog = Catalog::open(options, machine, board, service.engine.watcher());
    let outcome = catalog.and_then(|catalog| {
        let _ = service.catalog.set(catalog);
        Ok(keep_a_model_loaded(&service, service.catalog.get().expect("it has just been set"))?)
    });
    // A halted engine has told its own tasks why.
    if outcome.is_err() {
        service.gate.abandon();
    }
    close(FAREWELL);
    outcome
}

/// Returns how long clients may still take to read.
fn drain(service: &Service) -> Duration {
    let deadline = Instant::now() + service.limits.drain_timeout;
    service.board.set_draining();
    cluster::announce_drain();
    tracing::info!("draining {}", units::count(service.gate.close(), "request"));
    let left = service.gate.drain(deadline);
    if left > 0 {
        tracing::warn!("--drain-timeout has passed; ending {}", units::count(left, "request"));
    }
    service.gate.abandon();
    deadline.saturating_duration_since(Instant::now()).clamp(FAREWELL, 5 * FAREWELL)
}
