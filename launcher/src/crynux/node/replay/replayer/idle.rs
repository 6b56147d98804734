//! What the replayer does between tasks: it chooses a replay, and records its outcome.

use std::time::{Instant, SystemTime};

use super::{Model, Replayer, Resident};
use crate::crynux::node::devices::Request;
use crate::crynux::node::replay::attempt::{self, Sides, Verdict};
use crate::crynux::node::replay::kept::{Evidence, KeptTask};
use crate::crynux::node::replay::policy::{Unloading, Wait};
use crate::crynux::task::TaskError;
use crate::crynux::verify::{Agreement, Records, RecordsError, Timing};

impl Replayer {
    /// Takes one step, and says whether there was one.
    pub fn use_idle_time(&mut self, mut sides: Sides, interrupted: &dyn Fn() -> bool) -> bool {
        self.models.retain(|model| model.conditions.stock_version == sides.stock.version);
        let is_wanted = |task: &KeptTask| {
            self.models.iter().any(|it| it.conditions == task.evidence.conditions)
        };
        if self.kept.expire(SystemTime::now()) || self.kept.remove(|task| !is_wanted(task)) {
            return true;
        }
        if sides.devices.halt().is_some() {
            return false;
        }
        for index in 0..self.models.len() {
            let Model { conditions, .. } = &self.models[index];
            let next = self.kept.under(conditions).min_by_key(|task| task.evidence.stock_time);
            let Some(task) = next.cloned() else { continue };
            match self.may_unload_delegate(&self.models[index], &task.evidence, &sides) {
                Ok(may_unload) => self.replay(index, &task, &mut sides, may_unload, interrupted),
                Err(wait) if self.models[index].state == wait.to_string() => continue,
                Err(wait) => {
                    tracing::info!(
                        "{} is not verified yet: {wait}",
                        task.evidence.conditions.model
                    );
                    self.models[index].state = wait.to_string();
                }
            }
            return true;
        }
        self.prepare_for_next_task(&mut sides);
        false
    }

    /// An error means that the replay must wait.
    fn may_unload_delegate(
        &self,
        model: &Model,
        next: &Evidence,
        sides: &Sides,
    ) -> Result<bool, Wait> {
        let check = |cold_start| {
            let Evidence { stock_time, was_loaded, .. } = *next;
            Unloading {
                cold_start,
                max_cold_start: self.options.max_cold_start,
                demand: model.demand,
                first_replay: if was_loaded {
                    stock_time
                } else {
                    stock_time.saturating_sub(cold_start)
                },
                expected_pause: self.pauses.expected_rest(Instant::now()),
            }
            .check()
        };
        let displaced = self.loaded_resident(sides).filter(|it| it.conditions != model.conditions);
        displaced.map(|resident| check(resident.loading)).transpose()?;
        match check(self.delegate_cache.cold_start()) {
            Err(wait) if model.lacks_room && sides.delegate.may_hold_memory() => Err(wait),
            allowed => Ok(allowed.is_ok()),
        }
    }

    fn loaded_resident(&self, sides: &Sides) -> Option<&Resident> {
        let loaded = sides.devices.model()?;
        self.resident.as_ref().filter(|resident| resident.model.has_results_of(loaded))
    }

    fn replay(
        &mut self,
        index: usize,
        task: &KeptTask,
        sides: &mut Sides,
        may_unload_delegate: bool,
        interrupted: &dyn Fn() -> bool,
    ) {
        let loaded = |this: &Self, sides: &Sides| {
            [sides.delegate.may_hold_memory(), this.loaded_resident(sides).is_some()]
        };
        let (before, name) = (loaded(self, sides), &task.evidence.conditions.model);
        tracing::debug!("replaying a task of {name}");
        let verdict = attempt::replay(task, sides, may_unload_delegate, interrupted);
        if before.into_iter().zip(loaded(self, sides)).any(|(before, now)| before && !now) {
            tracing::info!("a model was unloaded to replay the tasks of {name}");
            self.models[index].demand.on_unloaded();
        }
        self.keeps_replayed_model.get_or_insert(false);
        let failure = match verdict {
            Ok(Verdict::NoRoom) => return self.models[index].lacks_room = true,
            Err(_) if interrupted() => return tracing::info!("a replay of {name} was interrupted"),
            Err(error) => Some(error),
            Ok(Verdict::Same(agreement, timing)) => {
                self.on_agreement(index, &agreement, timing).err().map(TaskError::execution)
            }
            Ok(Verdict::Different(how)) => {
                tracing::error!(
                    "{name} stays with the stock worker, as a replay has differed: {how}"
                );
                return self.on_difference(index, sides);
            }
        };
        self.kept.remove(|other| other.is(task));
        if let Some(error) = failure {
            tracing::warn!("a replay of {name} has failed: {}", error.detail);
            self.models[index].state = format!("its last replay failed: {}", error.public_detail());
        }
    }

    fn on_agreement(
        &mut self,
        index: usize,
        agreement: &Agreement,
        timing: Option<Timing>,
    ) -> Result<(), RecordsError> {
        let (path, needed_tokens) = (&self.records, self.options.verify_tokens.get());
        let Model { conditions, demand, agreed_tokens, state, .. } = &mut self.models[index];
        timing.map(|timing| Records::add_timing(path, conditions, timing)).transpose()?;
        let passed = Records::add_agreement(path, conditions, agreement, needed_tokens)?;
        let (records, name) = (Records::load(path), &conditions.model);
        *agreed_tokens = records.tally(conditions).map_or(0, |tally| tally.tokens);
        *state = Wait::Tasks.to_string();
        tracing::info!(
            "a replay of {name} agrees with the stock worker: {agreed_tokens} tokens in all"
        );
        if !passed.is_empty() {
            tracing::info!("{name} has passed, and now runs natively: {passed}");
            demand.on_pass();
        }
        self.kept.remove(|KeptTask { evidence, .. }| {
            evidence.conditions == *conditions
                && records.covers_task(conditions, &evidence.agreement).is_ok()
        });
        let has_passed = records.covers(conditions, &agreement.features).is_ok();
        self.keeps_replayed_model = Some(has_passed);
        if has_passed && self.kept.under(conditions).next().is_none() {
            self.models.remove(index);
        }
        Ok(())
    }

    fn on_difference(&mut self, index: usize, sides: &mut Sides) {
        let conditions = &self.models[index].conditions;
        if let Err(error) = Records::add_difference(&self.records, conditions) {
            // An earlier pass still stands. The task stays, to show the difference after a restart.
            tracing::error!("every task now goes to the delegate: {error}");
            return sides.devices.stop("a difference could not be recorded");
        }
        self.kept.remove(|task| task.evidence.conditions == *conditions);
        self.resident.take_if(|resident| resident.conditions == *conditions);
        self.models.remove(index);
        sides.devices.release();
    }

    /// Leaves the devices as the next real task is likely to want them.
    fn prepare_for_next_task(&mut self, sides: &mut Sides) {
        let Some(keeps_replayed_model) = self.keeps_replayed_model.take() else { return };
        let keeps_replayed_model = keeps_replayed_model || !sides.delegate.may_hold_memory();
        if self.loaded_resident(sides).is_some() || self.resident.is_none() && keeps_replayed_model
        {
            return;
        }
        sides.devices.release();
        let Some(Resident { model, .. }) = &self.resident else { return };
        let request = Request { model, suffices: &|_| true, may_unload_delegate: false };
        if let Ok(Some((engine, planned))) = sides.devices.acquire(&request, Some(sides.delegate)) {
            engine.preload_planned(planned);
        }
    }
}
