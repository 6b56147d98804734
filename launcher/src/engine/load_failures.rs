//! The models that a group has failed to load.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PlannedModel;

/// After this it is given the model again, since a download or a card's memory may have mended.
const SHUNNED: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Refusals(Vec<(Arc<PlannedModel>, Instant)>);

impl Refusals {
    pub fn note(&mut self, model: &Arc<PlannedModel>) {
        self.forget(model);
        self.0.push((model.clone(), Instant::now()));
    }

    pub fn forget(&mut self, model: &Arc<PlannedModel>) {
        self.0.retain(|(refused, _)| !Arc::ptr_eq(refused, model));
    }

    pub fn has(&self, model: &Arc<PlannedModel>) -> bool {
        self.time_of(model).is_some()
    }

    pub fn is_fresh(&self, model: &Arc<PlannedModel>) -> bool {
        self.time_of(model).is_some_and(|time| time.elapsed() < SHUNNED)
    }

    fn time_of(&self, model: &Arc<PlannedModel>) -> Option<Instant> {
        self.0.iter().find(|(refused, _)| Arc::ptr_eq(refused, model)).map(|(_, time)| *time)
    }
}
