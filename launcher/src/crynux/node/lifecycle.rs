//! Starts the worker, keeps it connected to the node, and cleans up at its exit.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use super::devices::Devices;
use super::dispatch::Dispatcher;
use super::inference::InferenceWorker;
use super::relay::Relay;
use super::session::{Session, SessionEnd};
use super::{ReplayOptions, Settings};
use crate::crynux::delegate::{Delegate, DelegateError, DelegateSettings};
use crate::crynux::wire::Role;
use crate::devices::{DeviceKind, DeviceOptions};
use crate::engine::EngineOptions;
use crate::models::hub::HubOptions;
use crate::planner::{ModeChoice, PlanOptions, TpFallback};
use crate::util::atomic_file::write_atomically;
use crate::web::http::Access;

/// As long as a node waits for its workers. We may well be up before it listens.
const NODE_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// About a second's worth. A task with a deadline goes to the delegate rather than wait for more.
const MAX_HASHED_BYTES: u64 = 1 << 30;
const UNREGISTER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("cannot write the pid file {path}: {1}", path = .0.display())]
    PidFile(PathBuf, io::Error),
    #[error(transparent)]
    Delegate(#[from] DelegateError),
    #[error("{0}")]
    Devices(String),
    #[error("no node has answered at {0} for {seconds} s: {1}", seconds = NODE_TIMEOUT.as_secs())]
    NoNode(String, SessionEnd),
}

#[derive(Clone)]
pub struct NodeOptions {
    /// The stock worker's command line. Without it nothing is checked against stock.
    pub delegate: Option<String>,
    /// The version to announce without a delegate.
    pub version: String,
    /// The file of passes and differences.
    pub records: PathBuf,
    pub replay: ReplayOptions,
    /// Where the inference role offers its status page.
    pub listen: Option<String>,
    pub access: Access,
    pub devices: DeviceOptions,
    pub plan: PlanOptions,
    pub engine: EngineOptions,
    pub hub: HubOptions,
}

/// What the worker undoes when it exits.
struct Cleanup {
    pid_file: PathBuf,
    relay: Option<Relay>,
}

static CLEANUP: OnceLock<Cleanup> = OnceLock::new();

impl Cleanup {
    fn run(&self) {
        self.relay.iter().for_each(|relay| relay.leave(UNREGISTER_TIMEOUT));
        // A successor may have taken the file over.
        if fs::read_to_string(&self.pid_file).is_ok_and(|pid| pid == process::id().to_string()) {
            let _ = fs::remove_file(&self.pid_file);
        }
    }
}

/// Called when a signal ends the process. A worker then exits with code 0, as the stock worker
/// does. In any other command this returns.
pub fn before_exit() {
    if let Some(cleanup) = CLEANUP.get() {
        cleanup.run();
        tracing::info!("stopped by a signal");
        process::exit(0);
    }
}

/// Works for the node until a signal ends the process, or the node is gone.
pub fn serve(settings: &Settings, mut options: NodeOptions) -> Result<Infallible, NodeError> {
    apply_settings(settings, &mut options);
    let worker_url = settings.worker_url.as_ref().filter(|_| settings.role == Role::Inference);
    let cleanup = CLEANUP.get_or_init(|| Cleanup {
        pid_file: settings.pid_file.clone(),
        relay: worker_url.map(|url| Relay::start(url, settings.proxy.as_deref())),
    });
    // A node that finds the file empty cannot start a worker again.
    write_atomically(&cleanup.pid_file, process::id().to_string().as_bytes())
        .map_err(|error| NodeError::PidFile(cleanup.pid_file.clone(), error))?;
    let ended = start(settings, options)
        .and_then(|dispatcher| stay_connected(settings, dispatcher, cleanup.relay.as_ref()));
    cleanup.run();
    ended
}

/// The node has told the network how it computes, so its settings override the options.
fn apply_settings(settings: &Settings, options: &mut NodeOptions) {
    let NodeOptions { plan, hub, .. } = options;
    if ![ModeChoice::default(), settings.mode].contains(&plan.mode)
        || ![TpFallback::default(), settings.tp_fallback].contains(&plan.tp_fallback)
    {
        tracing::warn!("GPT_EXECUTOR and GPT_TP_FALLBACK override --mode and --tp-fallback here");
    }
    (plan.mode, plan.tp_fallback) = (settings.mode, settings.tp_fallback);
    let cache_dir = settings.cache_dir.clone().or(hub.cache_dir.take());
    hub.cache_dir = Some(cache_dir.unwrap_or("models/huggingface".into()));
    hub.offline |= settings.role == Role::Inference;
    hub.hash_later_above = options
        .delegate
        .as_ref()
        .filter(|_| settings.role == Role::Inference)
        .map(|_| MAX_HASHED_BYTES);
    hub.proxy = settings.proxy.clone();
    if let Some(file) = Settings::ignored_file() {
        tracing::warn!("{} is ignored: settings come from the cw_ variables", file.display());
    }
}

fn start(settings: &Settings, options: NodeOptions) -> Result<Dispatcher, NodeError> {
    let for_delegate = DelegateSettings {
        cache_dir: options.hub.cache_dir.clone(),
        log_dir: settings.log.as_ref().map(|log| log.dir.clone()),
        ..DelegateSettings::default()
    };
    let start_delegate = |command| Delegate::start(command, settings.role, &for_delegate);
    let delegate = options.delegate.as_deref().map(start_delegate).transpose()?;
    let devices = (settings.role == Role::Inference).then(|| Devices::new(options.clone()));
    match devices.as_ref().map(Devices::roomiest) {
        Some(Err(error)) if delegate.is_none() => return Err(NodeError::Devices(error.detail)),
        Some(Err(error)) => tracing::warn!("every task will go to the delegate: {}", error.detail),
        Some(Ok(machine)) if !machine.is_cuda() && options.devices.device == DeviceKind::Auto => {
            tracing::warn!("no GPU is available, and the CPU gives different results from a card");
        }
        _ => {}
    }
    let inference = devices.map(|devices| InferenceWorker::new(options.clone(), devices));
    Ok(Dispatcher::new(inference, delegate, options.version, options.hub))
}

fn stay_connected(
    settings: &Settings,
    mut dispatcher: Dispatcher,
    relay: Option<&Relay>,
) -> Result<Infallible, NodeError> {
    let (mut last_contact, mut backoff, mut has_warned) = (Instant::now(), Duration::ZERO, false);
    loop {
        match Session::open(&settings.node_url, &mut dispatcher) {
            Ok(session) => {
                let opened = Instant::now();
                relay.inspect(|relay| relay.join(&session.hello.version));
                let ended = session.serve(&mut dispatcher);
                tracing::warn!("connecting to the node again: {ended}");
                relay.inspect(|relay| relay.leave(Duration::ZERO));
                (last_contact, has_warned) = (Instant::now(), false);
                if opened.elapsed() > MAX_BACKOFF {
                    backoff = Duration::ZERO;
                }
            }
            Err(why) if last_contact.elapsed() > NODE_TIMEOUT => {
                return Err(NodeError::NoNode(settings.node_url.clone(), why));
            }
            Err(why) if !has_warned => {
                tracing::warn!("waiting for the node at {}: {why}", settings.node_url);
                has_warned = true;
                // A node that has gone may come back with a worker of its own.
                dispatcher.release_devices();
            }
            Err(_) => {}
        }
        thread::sleep(backoff);
        backoff = (backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
    }
}
