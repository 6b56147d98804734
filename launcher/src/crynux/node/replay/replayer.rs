//! Judges the delegate's answers to real tasks, and keeps the tasks whose replay is needed.

mod idle;

use std::path::PathBuf;
use std::time::SystemTime;

use super::evidence::Answered;
use super::kept::{KeptTask, KeptTasks};
use crate::crynux::node::NodeOptions;
use crate::crynux::node::devices::Devices;
use crate::crynux::node::examine::Candidate;
use crate::crynux::node::placement::{Demand, Wait};
use crate::crynux::task::TaskErrorKind;
use crate::crynux::verify::{Conditions, Records, Uncovered};
use crate::crynux::wire::{Outcome, Reply};
use crate::web::status::Verification;

const MAX_MODELS: usize = 16;

pub struct Replayer {
    is_enabled: bool,
    needed_tokens: usize,
    records: PathBuf,
    kept: KeptTasks,
    /// The models that are being verified, the most recently used first.
    models: Vec<Model>,
}

struct Model {
    conditions: Conditions,
    demand: Demand,
    agreed_tokens: usize,
    /// Whether it has been found not to fit beside the delegate's model, in this pause.
    lacks_room: bool,
    /// What holds it up, other than a lack of tasks.
    obstacle: Option<String>,
}

impl Replayer {
    pub fn new(NodeOptions { replay, records, .. }: &NodeOptions) -> Self {
        let mut replayer = Self {
            is_enabled: !replay.no_self_verify,
            needed_tokens: replay.verify_tokens.get(),
            records: records.clone(),
            kept: KeptTasks::open(records.with_file_name("replays")),
            models: Vec::new(),
        };
        replayer.kept.remove(|_| replay.no_self_verify);
        replayer.expire();
        for KeptTask { evidence, .. } in Vec::from_iter(replayer.kept.iter().cloned()) {
            replayer.model(&evidence.conditions);
        }
        replayer
    }

    /// For the rest of this process.
    pub fn stop(&mut self) {
        (self.is_enabled, self.models) = (false, Vec::new());
        self.kept.remove(|_| true);
    }

    /// Deletes the tasks that have been kept too long, and says whether there were any.
    pub fn expire(&mut self) -> bool {
        self.kept.expire(SystemTime::now())
    }

    pub fn progress(&self) -> Vec<Verification> {
        let progress = |Model { conditions, agreed_tokens, obstacle, .. }: &Model| Verification {
            model: conditions.model.clone(),
            agreed_tokens: *agreed_tokens,
            needed_tokens: self.needed_tokens,
            kept_tasks: self.kept.under(conditions).count(),
            obstacle: obstacle.clone(),
        };
        self.models.iter().map(progress).collect()
    }

    pub fn on_task_end(&mut self) {
        self.models.iter_mut().for_each(|model| model.lacks_room = false);
    }

    /// Records a difference if the delegate's reply alone shows one, and says whether it does.
    pub fn judge_reply(
        &mut self,
        candidate: &Candidate,
        stock: &Reply,
        devices: &mut Devices,
    ) -> bool {
        let Some((conditions, _)) = &candidate.comparable else { return false };
        let how = match &stock.outcome {
            Outcome::Error(traceback) => (traceback
                .contains(&TaskErrorKind::ArgsInvalid.to_string()))
            .then(|| "it calls a task invalid that we would run".into()),
            _ => (candidate.reply.differing_field(stock))
                .map(|field| format!("its reply differs from ours in {field:.80}")),
        };
        how.inspect(|how| self.on_difference(conditions, how, devices)).is_some()
    }

    /// Call it before the node hears of the result, after which it may delete the files.
    pub fn on_success(&mut self, answered: Answered) {
        let Answered { task, candidate, time, .. } = answered;
        let Some((conditions, agreement)) =
            candidate.comparable.as_ref().filter(|_| self.is_enabled)
        else {
            return;
        };
        let records = Records::load(&self.records);
        if let Ok(()) | Err(Uncovered::Records(_) | Uncovered::Differed(_)) =
            records.covers_task(conditions, agreement)
        {
            return;
        }
        let kept = self.kept.under(conditions).map(|task| &task.evidence.agreement);
        let after_replays = records.assuming(conditions, kept, self.needed_tokens);
        if after_replays.covers_task(conditions, agreement).is_ok() {
            return self.model(conditions).demand.on_missed_task(time);
        }
        let kept =
            answered.into_evidence(conditions, agreement, self.needed_tokens).and_then(|it| {
                self.kept
                    .add(it, task.frame())
                    .map_err(|error| format!("it cannot be written: {error}"))
            });
        let model = self.model(conditions);
        if let Err(why) = kept {
            tracing::info!("task {:?} is not kept for a replay: {why}", task.id);
            model.obstacle = Some(format!("a task was not kept, since {why}"));
        }
    }

    fn on_difference(&mut self, conditions: &Conditions, how: &str, devices: &mut Devices) {
        tracing::error!(
            "{} stays with the stock worker, which has differed: {how}",
            conditions.model
        );
        if let Err(error) = Records::add_difference(&self.records, conditions) {
            // An earlier pass still stands. A kept task stays, to show it again after a restart.
            tracing::error!("every task now goes to the delegate: {error}");
            return devices.stop("a difference could not be recorded");
        }
        self.kept.remove(|task| task.evidence.conditions == *conditions);
        self.models.retain(|model| model.conditions != *conditions);
        devices.release();
    }

    /// Moves the model to the front.
    fn model(&mut self, conditions: &Conditions) -> &mut Model {
        let known = self.models.extract_if(.., |model| model.conditions == *conditions).last();
        let new = || Model {
            conditions: conditions.clone(),
            demand: Demand::default(),
            agreed_tokens: Records::load(&self.records)
                .tally(conditions)
                .map_or(0, |it| it.tokens()),
            lacks_room: false,
            obstacle: None,
        };
        self.models.insert(0, known.unwrap_or_else(new));
        self.models.truncate(MAX_MODELS);
        &mut self.models[0]
    }
}

impl Model {
    /// Says whether that is news.
    fn waits_for(&mut self, wait: Wait) -> bool {
        let obstacle = (wait != Wait::Tasks).then(|| wait.to_string());
        let is_news = obstacle.is_some() && self.obstacle != obstacle;
        if is_news {
            let name = &self.conditions.model;
            match wait {
                Wait::Deadline(_) => tracing::warn!("{name} cannot be verified now: {wait}"),
                _ => tracing::info!("{name} is not verified yet: {wait}"),
            }
            self.obstacle = obstacle;
        }
        is_news
    }
}
