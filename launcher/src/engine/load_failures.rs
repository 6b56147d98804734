//! The models that a group has failed to load.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PlannedModel;

/// After this long the group may try again, since a download may have finished or memory come free.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct LoadFailures(Vec<(Arc<PlannedModel>, Instant)>);

impl LoadFailures {
    pub fn record(&mut self, model: &Arc<PlannedModel>) {
        self.remove(model);
        self.0.push((model.clone(), Instant::now()));
    }

    pub fn remove(&mut self, model: &Arc<PlannedModel>) {
        self.0.retain(|(failed, _)| !Arc::ptr_eq(failed, model));
    }

    pub fn contains(&self, model: &Arc<PlannedModel>) -> bool {
        self.failed_at(model).is_some()
    }

    pub fn is_recent(&self, model: &Arc<PlannedModel>) -> bool {
        self.failed_at(model).is_some_and(|time| time.elapsed() < RETRY_AFTER)
    }

    fn failed_at(&self, model: &Arc<PlannedModel>) -> Option<Instant> {
        self.0.iter().find(|(failed, _)| Arc::ptr_eq(failed, model)).map(|(_, time)| *time)
    }
}
