//! Keeps a model on the ranks. A server that is not ready gets no request that would load one.

use std::collections::BTreeSet;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use super::catalog::Catalog;
use super::routes::Service;
use crate::engine::{EngineError, EngineEvent};
use crate::ranks::supervisor::{Halt, RestartBudget};

/// How often the files are looked at while a model is loaded.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Loads the first model, and after a failed load the others in turn, until the engine halts.
pub fn keep_a_model_loaded(service: &Service, catalog: &Catalog) -> Result<Halt, EngineError> {
    let (events, models) = (service.engine.events(), service.models.len());
    // All of these start over once a model has been loaded.
    let (mut failed, mut attempts, mut logged) = (BTreeSet::new(), 0, BTreeSet::new());
    let (mut is_vacant, mut is_stranded) = (true, false);
    loop {
        let rounds = (attempts / models) as u32;
        let pause = if is_vacant { RestartBudget::back_off(rounds) } else { CHECK_INTERVAL };
        match events.recv_timeout(pause) {
            Ok(EngineEvent::Halted(halt)) => return Ok(halt),
            Ok(EngineEvent::Serving) => {
                (failed, attempts, logged, is_vacant, is_stranded) = Default::default();
            }
            Ok(EngineEvent::LoadFailed(model)) => {
                failed.extend(catalog.index_of(&model));
                is_vacant = true;
            }
            // What is loaded may be of no use to requests: a task's copy of a model, or a pipeline.
            Err(RecvTimeoutError::Timeout) if !is_vacant => {
                is_stranded = !catalog.has_usable_model();
            }
            Err(RecvTimeoutError::Timeout) => {
                let index =
                    (0..models).find(|it| !failed.contains(it)).unwrap_or(attempts % models);
                attempts += 1;
                match catalog.preload(index, &service.engine).map_err(|it| format!("{it:#}")) {
                    Ok(()) => is_vacant = false,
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
        service.board.set_failing(is_stranded || failed.len() == models);
    }
}
