//! What the replayer does between tasks: it chooses a replay, and records its outcome.

use super::{Model, Replayer};
use crate::crynux::node::placement::{Replay, Wait};
use crate::crynux::node::replay::attempt::{self, IdleWorker, Verdict};
use crate::crynux::node::replay::kept::{Evidence, KeptTask};
use crate::crynux::task::TaskError;
use crate::crynux::verify::{Agreement, Records, RecordsError, Tally, Timing};

impl Replayer {
    /// Takes one step, and says whether there was one.
    pub fn use_idle_time(
        &mut self,
        worker: &mut IdleWorker,
        interrupted: &dyn Fn() -> bool,
    ) -> bool {
        self.models.retain(|model| model.conditions.stock_version == worker.stock.version);
        let is_wanted = |task: &KeptTask| {
            self.models.iter().any(|it| it.conditions == task.evidence.conditions)
        };
        if self.kept.remove(|task| !is_wanted(task)) {
            return true;
        }
        for index in 0..self.models.len() {
            let model = &self.models[index];
            let next = self.kept.under(&model.conditions).min_by_key(|it| it.evidence.stock_time);
            let Some(task) = next.cloned() else { continue };
            match model.may_unload_delegate(&task.evidence, worker) {
                Ok(may_unload) => self.replay(index, &task, worker, may_unload, interrupted),
                Err(wait) if self.models[index].waits_for(wait) => {}
                Err(_) => continue,
            }
            return true;
        }
        false
    }

    fn replay(
        &mut self,
        index: usize,
        task: &KeptTask,
        worker: &mut IdleWorker,
        may_unload_delegate: bool,
        interrupted: &dyn Fn() -> bool,
    ) {
        let loaded = |it: &IdleWorker| it.placement.loaded_models(it.devices, it.delegate);
        let (conditions, loaded_before) = (&task.evidence.conditions, loaded(worker));
        let name = &conditions.model;
        tracing::debug!("replaying a task of {name}");
        let verdict = attempt::replay(task, worker, may_unload_delegate, interrupted);
        if loaded(worker) < loaded_before {
            tracing::info!("a model was unloaded to replay the tasks of {name}");
            self.models[index].demand.on_unloaded();
        }
        worker.placement.on_replay(false);
        let recorded = match verdict {
            Ok(Verdict::NoRoom) => return self.models[index].lacks_room = true,
            Err(_) if interrupted() => return tracing::info!("a replay of {name} was interrupted"),
            Ok(Verdict::Different(how)) => {
                worker.placement.on_difference(conditions);
                return self.on_difference(conditions, &how, worker.devices);
            }
            Ok(Verdict::Same(agreement, timing)) => {
                self.on_agreement(index, &agreement, timing).map_err(TaskError::execution)
            }
            Err(error) => Err(error),
        };
        self.kept.remove(|other| other.is(task));
        match recorded {
            Ok(has_passed) => {
                worker.placement.on_replay(has_passed);
                if has_passed && self.kept.under(conditions).next().is_none() {
                    self.models.remove(index);
                }
            }
            Err(error) => {
                tracing::warn!("a replay of {name} has failed: {}", error.detail);
                let why = format!("its last replay failed: {}", error.public_detail());
                self.models[index].obstacle = Some(why);
            }
        }
    }

    /// Says whether a pass now covers tasks like this one.
    fn on_agreement(
        &mut self,
        index: usize,
        agreement: &Agreement,
        timing: Option<Timing>,
    ) -> Result<bool, RecordsError> {
        let Model { conditions, demand, agreed_tokens, obstacle, .. } = &mut self.models[index];
        let (path, name) = (&self.records, &conditions.model);
        timing.map(|timing| Records::add_timing(path, conditions, timing)).transpose()?;
        let passed = Records::add_agreement(path, conditions, agreement, self.needed_tokens)?;
        let records = Records::load(path);
        (*agreed_tokens, *obstacle) = (records.tally(conditions).map_or(0, Tally::tokens), None);
        tracing::info!(
            "a replay of {name} agrees with the stock worker: {agreed_tokens} tokens in all"
        );
        if !passed.is_empty() {
            tracing::info!("{name} has passed, and now runs natively: {passed}");
            demand.on_pass();
        }
        Ok(records.covers(conditions, &agreement.features).is_ok())
    }
}

impl Model {
    /// An error means that its replay of `next` must wait.
    fn may_unload_delegate(&self, next: &Evidence, worker: &IdleWorker) -> Result<bool, Wait> {
        let Evidence { ref conditions, stock_time, was_loaded, .. } = *next;
        let replay = Replay { conditions, demand: self.demand, stock_time, was_loaded };
        worker.placement.check_own_model(&replay, worker.devices)?;
        match worker.placement.check_delegate(&replay) {
            Err(wait) if self.lacks_room && worker.delegate.may_hold_memory() => Err(wait),
            allowed => Ok(allowed.is_ok()),
        }
    }
}
