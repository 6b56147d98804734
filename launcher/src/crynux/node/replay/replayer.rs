//! Watches the real tasks, and keeps those whose replay is needed.

mod idle;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::delegate_cache::{DelegateCache, Run};
use super::evidence::{Answered, StockText};
use super::kept::{KeptTask, KeptTasks};
use super::options::ReplayOptions;
use super::policy::{Demand, Pauses, Wait};
use crate::crynux::node::NodeOptions;
use crate::crynux::node::examine::Candidate;
use crate::crynux::node::inference::Delegated;
use crate::crynux::verify::{Conditions, Records, Uncovered};
use crate::crynux::wire::{Outcome, TaskFrame};
use crate::engine::PlannedModel;
use crate::web::status::Verification;

const MAX_MODELS: usize = 16;

pub struct Replayer {
    options: ReplayOptions,
    records: PathBuf,
    kept: KeptTasks,
    /// The models that are being verified, the most recently used first.
    models: Vec<Model>,
    delegate_cache: DelegateCache,
    pauses: Pauses,
    /// Our model of the last real task, if that ran natively.
    resident: Option<Resident>,
    /// Set by a replay, to whether its model is likely to get the next task.
    keeps_replayed_model: Option<bool>,
}

struct Model {
    conditions: Conditions,
    demand: Demand,
    agreed_tokens: usize,
    /// Whether it has been found not to fit beside the delegate's model, in this pause.
    lacks_room: bool,
    state: String,
}

struct Resident {
    conditions: Conditions,
    model: Arc<PlannedModel>,
    loading: Duration,
}

impl Replayer {
    pub fn new(NodeOptions { replay, records, .. }: &NodeOptions) -> Self {
        let mut replayer = Self {
            options: replay.clone(),
            records: records.clone(),
            kept: KeptTasks::open(records.with_file_name("replays")),
            models: Vec::new(),
            delegate_cache: DelegateCache::default(),
            pauses: Pauses::new(Instant::now()),
            resident: None,
            keeps_replayed_model: None,
        };
        replayer.kept.remove(|_| replay.no_self_verify);
        for KeptTask { evidence, .. } in Vec::from_iter(replayer.kept.iter().cloned()) {
            replayer.model(&evidence.conditions);
        }
        replayer
    }

    /// For the rest of this process.
    pub fn stop(&mut self) {
        (self.options.no_self_verify, self.models) = (true, Vec::new());
        self.kept.remove(|_| true);
    }

    pub fn delegate_holds(&self, task: &TaskFrame) -> bool {
        self.delegate_cache.holds(task)
    }

    pub fn progress(&self) -> Vec<Verification> {
        let progress = |Model { conditions, agreed_tokens, state, .. }: &Model| Verification {
            model: conditions.model.clone(),
            agreed_tokens: *agreed_tokens,
            needed_tokens: self.options.verify_tokens.get(),
            kept_tasks: self.kept.under(conditions).count(),
            state: state.clone(),
        };
        self.models.iter().map(progress).collect()
    }

    pub fn on_task_start(&mut self) {
        self.pauses.end(Instant::now());
        self.keeps_replayed_model = None;
    }

    pub fn on_task_end(&mut self) {
        self.pauses.start(Instant::now());
        self.models.iter_mut().for_each(|model| model.lacks_room = false);
    }

    pub fn on_released(&mut self) {
        self.resident = None;
    }

    pub fn on_unknown_work(&mut self) {
        self.delegate_cache.on_unknown_work();
    }

    pub fn on_native_task(
        &mut self,
        conditions: &Conditions,
        model: &Arc<PlannedModel>,
        loading: Duration,
    ) {
        let earlier = self.resident.take().filter(|it| it.conditions == *conditions);
        let loading = earlier.map_or(loading, |it| it.loading.max(loading));
        self.resident =
            Some(Resident { conditions: conditions.clone(), model: model.clone(), loading });
    }

    /// Call it before the node hears of the result, after which it may delete the files.
    pub fn on_delegated_task(
        &mut self,
        task: &TaskFrame,
        candidate: Option<Candidate>,
        delegated: Option<&Delegated>,
        stock_version: &str,
    ) {
        let Some(delegated) = delegated.filter(|it| it.reply.outcome == Outcome::Success) else {
            return self.delegate_cache.on_failure(task);
        };
        let (text, &Delegated { time, was_empty, .. }) = (StockText::read(task), delegated);
        let run = Run { time, tokens: text.as_ref().map_or(0, |text| text.tokens), was_empty };
        let observation = self.delegate_cache.on_success(task, run);

        let Some(candidate) = candidate.as_ref().filter(|_| !self.options.no_self_verify) else {
            return;
        };
        let claim = candidate.claim.as_ref().filter(|(it, _)| it.stock_version == stock_version);
        let Some((conditions, claimed)) = claim else { return };
        let (records, needed_tokens) =
            (Records::load(&self.records), self.options.verify_tokens.get());
        if let Ok(()) | Err(Uncovered::Records(_) | Uncovered::Differed(_)) =
            records.covers_task(conditions, claimed)
        {
            return;
        }
        let kept = self.kept.under(conditions).map(|task| &task.evidence.agreement);
        if records
            .assuming(conditions, kept, needed_tokens)
            .covers_task(conditions, claimed)
            .is_ok()
        {
            return self.model(conditions).demand.on_missed_task(time);
        }
        let answered = Answered { task, candidate, delegated, text, observation };
        let kept = answered.into_evidence(needed_tokens).and_then(|evidence| {
            self.kept
                .add(evidence, task.frame())
                .map_err(|error| format!("it cannot be written: {error}"))
        });
        let model = self.model(conditions);
        if let Err(why) = kept {
            tracing::info!("task {:?} is not kept for a replay: {why}", task.id);
            model.state = why;
        }
    }

    /// Moves the model to the front.
    fn model(&mut self, conditions: &Conditions) -> &mut Model {
        let known = self.models.extract_if(.., |model| model.conditions == *conditions).last();
        let new = || Model {
            conditions: conditions.clone(),
            demand: Demand::default(),
            agreed_tokens: Records::load(&self.records).tally(conditions).map_or(0, |it| it.tokens),
            lacks_room: false,
            state: Wait::Tasks.to_string(),
        };
        self.models.insert(0, known.unwrap_or_else(new));
        self.models.truncate(MAX_MODELS);
        &mut self.models[0]
    }
}
