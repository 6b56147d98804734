//! Keeps a model on the ranks. A server that is not ready gets no request that would load one.

use std::collections::BTreeSet;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use super::catalog::Catalog;
use super::routes::Service;
use crate::engine::{EngineError, EngineEvent};
use crate::supervisor::{Halt, RestartBudget};

/// Loads the first model, and after a failed load the others in turn, until the engine halts.
pub fn keep_a_model_loaded(service: &Service, catalog: &Catalog) -> Result<Halt, EngineError> {
    let (events, models) = (service.engine.events(), service.models.len());
    // All of these start over once a model has been loaded.
    let (mut failed, mut attempts, mut logged) = (BTreeSet::new(), 0, BTreeSet::new());
    let mut is_vacant = true;
    loop {
        let rounds = (attempts / models) as u32;
        let pause = if is_vacant { RestartBudget::back_off(rounds) } else { Duration::MAX };
        match events.recv_timeout(pause) {
            Ok(EngineEvent::Halted(halt)) => return Ok(halt),
            Ok(EngineEvent::Serving) => {
                (failed, attempts, logged, is_vacant) = Default::default();
            }
            Ok(EngineEvent::Vacated(model)) => {
                failed.extend(catalog.index_of(&model));
                is_vacant = true;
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
        service.board.set_failing(failed.len() == models);
    }
}
