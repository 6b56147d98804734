//! Keeps a model on the ranks. A server that is not ready gets no request that would load one.

use std::collections::BTreeSet;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use super::catalog::Catalog;
use super::state::ServerState;
use crate::engine::{EngineError, EngineEvent};
use crate::ranks::supervisor::{HaltReason, RestartBudget};

/// How often the files are checked while a model is loaded.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Loads the first model, and after a failed load the others in turn, until the engine halts.
pub fn keep_a_model_loaded(
    state: &ServerState,
    catalog: &Catalog,
) -> Result<HaltReason, EngineError> {
    let (events, models) = (state.engine.events(), state.names.count());
    // All of these start over once a model has been loaded.
    let (mut failed, mut attempts, mut logged) = (BTreeSet::new(), 0, BTreeSet::new());
    let (mut is_unloaded, mut lacks_usable_model) = (true, false);
    loop {
        let rounds = (attempts / models) as u32;
        let timeout = if is_unloaded { RestartBudget::back_off(rounds) } else { CHECK_INTERVAL };
        match events.recv_timeout(timeout) {
            Ok(EngineEvent::Halted(halt)) => return Ok(halt),
            Ok(EngineEvent::Serving) => {
                (failed, attempts, logged, is_unloaded, lacks_usable_model) = Default::default();
            }
            Ok(EngineEvent::LoadFailed(model)) => {
                failed.extend(catalog.index_of(&model));
                is_unloaded = true;
            }
            // The loaded model may be of no use to requests: a task's copy of a model, or a
            // pipeline.
            Err(RecvTimeoutError::Timeout) if !is_unloaded => {
                lacks_usable_model = !catalog.has_usable_model();
            }
            Err(RecvTimeoutError::Timeout) => {
                let index =
                    (0..models).find(|it| !failed.contains(it)).unwrap_or(attempts % models);
                attempts += 1;
                match catalog.preload(index, &state.engine).map_err(|it| format!("{it:#}")) {
                    Ok(()) => is_unloaded = false,
                    Err(error) => {
                        failed.insert(index);
                        if logged.insert(error.clone()) {
                            tracing::warn!("{error}; trying again");
                        }
                    }
                }
            }
            Err(RecvTimeoutError::Disconnected) => return Err(EngineError::Stopped),
        }
        state.tracker.set_failing(lacks_usable_model || failed.len() == models);
    }
}
