//! Starts the server, drains it on SIGTERM, and closes it when the engine halts.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use super::ServeOptions;
use super::admission::RequestQueue;
use super::catalog::{Catalog, ModelNames};
use super::reload::keep_a_model_loaded;
use super::state::ServerState;
use super::{anthropic, crynux, openai, tokenize};
use crate::engine::{Engine, EngineDevices};
use crate::ranks::cluster;
use crate::ranks::supervisor::{HaltReason, Phase};
use crate::util::{os, process, units};
use crate::web::http::{Access, Server, WANTED_DESCRIPTORS};
use crate::web::status::{self, StatusTracker};

/// How long the last responses and errors get to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns only if the engine halts. Probes and the status page are served once the devices are
/// found, while the models are still being fetched.
pub fn serve(
    address: &str,
    access: &Access,
    mut options: ServeOptions,
    open_devices: impl FnOnce() -> anyhow::Result<EngineDevices>,
) -> anyhow::Result<HaltReason> {
    let names = ModelNames::new(&options.models, &options.served_names)?;
    os::raise_descriptor_limit(WANTED_DESCRIPTORS);
    let server = Server::bind(address, access)?;
    if server.work_limit() < options.limits.max_queue {
        tracing::warn!(
            "the limit on open files allows {} requests at once, and --max-queue is {}; raise \
             `ulimit -Hn` to {WANTED_DESCRIPTORS}",
            server.work_limit(),
            options.limits.max_queue
        );
    }
    let (observer, devices) = (options.trace.start()?, open_devices()?);
    options.plan = options.plan.preferring_invariant(&devices.machine);
    let (machine, engine) = (&devices.machine, Engine::start(devices.clone(), &options.engine));
    engine.set_timeline_observer(observer);
    let offered = (0..names.count()).map(|index| names.name(index).into()).collect();
    let tracker = StatusTracker::new(&options.devices, &options.plan, Some(machine), offered);
    tracker.watch(&engine);
    let state = Arc::new(ServerState {
        queue: RequestQueue::new(options.limits.max_queue, options.limits.max_body_bytes()),
        catalog: SetOnce::new(),
        limits: options.limits,
        names: names.clone(),
        started: chrono::Utc::now().timestamp(),
        tracker: tracker.clone(),
        engine,
    });
    let apis = openai::routes()
        .merge(anthropic::routes())
        .merge(tokenize::routes())
        .merge(crynux::routes());
    let router = apis.with_state(state.clone()).merge(status::routes(tracker.clone()));
    let running = Arc::new(Mutex::new(Some(server.spawn(router))));
    // Both a drain and a halt may come here, and the second must wait for the first.
    let close = move |timeout| {
        let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
        running.take().into_iter().for_each(|running| running.close(timeout));
    };
    process::drain_on_sigterm({
        let (state, close) = (state.clone(), close.clone());
        move || {
            close(drain(&state));
            // The main thread is then on its way out, with the halt's exit code.
            while state.engine.status().is_ok_and(|status| status.phase == Phase::Halted) {
                std::thread::park();
            }
        }
    });

    let devices = devices.with_measured_links(&options.plan, &options.engine);
    state.engine.avoid_transports(&devices.failed_transports);
    let catalog = Catalog::open(names, options, devices.machine, tracker, state.engine.monitor());
    let outcome = catalog.and_then(|catalog| {
        let _ = state.catalog.set(catalog);
        Ok(keep_a_model_loaded(&state, state.catalog.get().expect("it has just been set"))?)
    });
    // A halted engine has told its own tasks why.
    if outcome.is_err() {
        state.queue.abort();
    }
    close(FLUSH_TIMEOUT);
    outcome
}

/// Returns how long clients may still take to read.
fn drain(state: &ServerState) -> Duration {
    let deadline = Instant::now() + state.limits.drain_timeout;
    state.tracker.set_draining();
    cluster::announce_drain();
    tracing::info!("draining {}", units::count(state.queue.close(), "request"));
    let remaining = state.queue.drain(deadline);
    if remaining > 0 {
        tracing::warn!("--drain-timeout has passed; ending {}", units::count(remaining, "request"));
    }
    state.queue.abort();
    deadline.saturating_duration_since(Instant::now()).clamp(FLUSH_TIMEOUT, 5 * FLUSH_TIMEOUT)
}
