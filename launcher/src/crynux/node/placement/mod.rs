//! Decides which side's model the devices hold, where both do not fit, and what is loaded while the
//! node is idle. Real tasks and replays both ask here before they unload a model.

mod delegate_cache;
mod policy;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::delegate_cache::{Observation, Run};
pub use self::policy::{Demand, Wait};

use self::delegate_cache::DelegateCache;
use self::policy::{Pauses, Unloading};
use super::devices::{Devices, Request};
use crate::crynux::delegate::Delegate;
use crate::crynux::verify::Conditions;
use crate::crynux::wire::TaskFrame;
use crate::engine::PlannedModel;

/// After this many delegated tasks in a row, the next one is likely to be delegated too.
const MAX_DELEGATED_TASKS: usize = 3;

pub struct Placement {
    max_cold_start: Duration,
    pub delegate: DelegateCache,
    pauses: Pauses,
    latest: Option<LatestModel>,
    /// What to do once this pause has no more replays.
    afterwards: Afterwards,
}

/// The model of the latest native task.
struct LatestModel {
    conditions: Conditions,
    model: Arc<PlannedModel>,
    loading: Duration,
    delegated_since: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Afterwards {
    Nothing,
    LoadLatest,
    /// The model that was replayed has passed.
    KeepReplayed,
}

/// A replay that asks for the devices.
pub struct Replay<'a> {
    pub conditions: &'a Conditions,
    pub demand: Demand,
    pub stock_time: Duration,
    /// Whether that time is without loading.
    pub was_loaded: bool,
}

impl Placement {
    pub fn new(max_cold_start: Duration) -> Self {
        Self {
            max_cold_start,
            delegate: DelegateCache::default(),
            pauses: Pauses::new(Instant::now()),
            latest: None,
            afterwards: Afterwards::Nothing,
        }
    }

    pub fn on_task_start(&mut self) {
        self.pauses.end(Instant::now());
        self.afterwards = Afterwards::Nothing;
    }

    pub fn on_task_end(&mut self) {
        self.pauses.start(Instant::now());
    }

    pub fn on_native_task(
        &mut self,
        conditions: &Conditions,
        model: &Arc<PlannedModel>,
        loading: Duration,
    ) {
        let earlier = self.latest.take().filter(|it| it.conditions == *conditions);
        self.latest = Some(LatestModel {
            conditions: conditions.clone(),
            model: model.clone(),
            loading: earlier.map_or(loading, |it| it.loading.max(loading)),
            delegated_since: 0,
        });
    }

    /// Our ranks have ended for a task of the delegate's.
    pub fn on_delegated_task(&mut self) {
        self.latest.iter_mut().for_each(|latest| latest.delegated_since += 1);
        self.latest.take_if(|latest| latest.delegated_since > MAX_DELEGATED_TASKS);
        self.afterwards = Afterwards::LoadLatest;
    }

    pub fn on_replay(&mut self, has_passed: bool) {
        self.afterwards =
            if has_passed { Afterwards::KeepReplayed } else { Afterwards::LoadLatest };
    }

    pub fn on_difference(&mut self, conditions: &Conditions) {
        self.latest.take_if(|latest| latest.conditions == *conditions);
    }

    /// For a covered task. If the delegate has this very model, the two sides could take turns with
    /// it, and load it for every task.
    pub fn may_unload_for_task(&self, task: &TaskFrame) -> bool {
        let covered_time = self.delegate.covered_time(task);
        covered_time.is_none_or(|time| policy::pays_back(time, self.delegate.cold_start()))
    }

    /// Whether the replay may unload our own latest model, if that is in its way.
    pub fn check_own_model(&self, replay: &Replay, devices: &Devices) -> Result<(), Wait> {
        let displaced =
            self.loaded_latest(devices).filter(|it| it.conditions != *replay.conditions);
        displaced.map_or(Ok(()), |latest| self.check(replay, latest.loading))
    }

    /// Whether the replay may unload the delegate.
    pub fn check_delegate(&self, replay: &Replay) -> Result<(), Wait> {
        self.check(replay, self.delegate.cold_start())
    }

    /// How many models are loaded that a real task may want.
    pub fn loaded_models(&self, devices: &Devices, delegate: &Delegate) -> usize {
        usize::from(delegate.may_hold_memory()) + usize::from(self.loaded_latest(devices).is_some())
    }

    /// Leaves the devices as the next real task is likely to want them, and unloads no delegate.
    pub fn prepare_for_next_task(&mut self, devices: &mut Devices, delegate: &mut Delegate) {
        let is_wanted = match std::mem::replace(&mut self.afterwards, Afterwards::Nothing) {
            Afterwards::Nothing => true,
            Afterwards::LoadLatest => self.latest.is_none() && !delegate.may_hold_memory(),
            Afterwards::KeepReplayed => {
                self.latest.as_ref().is_none_or(|it| it.delegated_since > 0)
            }
        };
        if is_wanted || self.loaded_latest(devices).is_some() {
            return;
        }
        devices.release();
        let Some(LatestModel { model, .. }) = &self.latest else { return };
        let request = Request { model, suffices: &|_| true, may_unload_delegate: false };
        if let Ok(Some((engine, planned))) = devices.acquire(&request, Some(delegate)) {
            engine.preload_planned(planned);
        }
    }

    fn check(&self, replay: &Replay, cold_start: Duration) -> Result<(), Wait> {
        let loading = if replay.was_loaded { Duration::ZERO } else { cold_start };
        let unloading = Unloading {
            cold_start,
            max_cold_start: self.max_cold_start,
            demand: replay.demand,
            first_replay: replay.stock_time.saturating_sub(loading),
            expected_pause: self.pauses.expected_rest(Instant::now()),
        };
        unloading.check()
    }

    fn loaded_latest(&self, devices: &Devices) -> Option<&LatestModel> {
        let loaded = devices.model()?;
        self.latest.as_ref().filter(|latest| latest.model.has_results_of(loaded))
    }
}
