//! The scheduler of text tasks. This file has their queue, and what ends or interrupts them. The
//! steps themselves come from `per_task` under `reference`, and from `spans` under `invariant`.
//!
//! A task leaves the ranks by a release step, whether it finished, failed or was cancelled.

mod admission;
mod blame;
mod catch_up;
mod costs;
mod limits;
mod masks;
mod pacing;
mod per_task;
mod pictures;
mod spans;
mod speculation;
mod step_queue;
mod task;
mod token_log;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crynux_protocol::description::{Description, Vision};
use crynux_protocol::job::Job;
use crynux_protocol::step::{TaskId, TaskOutput, Work};

use self::costs::Costs;
pub use self::limits::SchedulerLimits;
use self::pacing::Pacing;
use self::speculation::Timings;
use self::step_queue::StepQueue;
pub use self::task::TextTaskState;
use super::{Scheduler, TaskState, TaskUpdate};
use crate::engine::image_decoding::{DecodedPictures, PictureSource};
use crate::engine::kv_cache::{BlockManager, CacheUsage, KvCacheBudget, PrefixKeys};
use crate::engine::masks::MaskJob;
use crate::engine::{EngineError, ReplayProgress};
use crate::ranks::supervisor::{Deployment, ModelKind, SELF_TEST, TaskFault};

/// A prefill, and enough decode steps that graphs are captured and replayed.
const SELF_TEST_TOKENS: usize = 8;

pub struct TextScheduler {
    limits: SchedulerLimits,
    /// `None` under `reference`.
    paged: Option<PagedState>,
    waiting: VecDeque<TextTaskState>,
    /// Ordered by how long each task has waited for a step, longest first.
    running: VecDeque<TextTaskState>,
    steps: StepQueue,
    /// The pixel count of each task whose pictures are being decoded. A cancel does not stop the
    /// decoding, so an entry may outlive its task.
    decoding: BTreeMap<TaskId, usize>,
    updates: Vec<(TaskId, TaskUpdate)>,
}

/// What the scheduler needs to make spans.
struct PagedState {
    blocks: BlockManager,
    pacing: Pacing,
    timings: Timings,
    vision: Option<Vision>,
    /// Whether image tokens attend to the later ones of their picture, so no chunk may end in it.
    keeps_pictures_whole: bool,
    /// How many spans have run to catch up.
    passes: usize,
}

impl PagedState {
    fn of(limits: &SchedulerLimits, model: Option<&Description>) -> Option<Self> {
        let KvCacheBudget::Paged(paging) = limits.kv_cache else { return None };
        Some(Self {
            blocks: BlockManager::new(paging),
            pacing: Pacing::new(paging.chunk_tokens, model.map(Costs::of).unwrap_or_default()),
            timings: Timings::default(),
            passes: 0,
            vision: model.and_then(|model| model.vision.clone()),
            keeps_pictures_whole: model.and_then(Description::whole_picture_tokens).is_some(),
        })
    }

    /// The task's pictures must have been decoded.
    fn keys_of(&self, task: &TextTaskState) -> PrefixKeys {
        match self.blocks.paging().prefix_cache {
            true => task.prefix_keys(self.vision.as_ref()).clone(),
            false => PrefixKeys::default(),
        }
    }
}

impl TextScheduler {
    pub fn new(limits: SchedulerLimits) -> Self {
        let (waiting, running, steps, decoding, updates) = Default::default();
        let paged = PagedState::of(&limits, None);
        Self { limits, paged, waiting, running, steps, decoding, updates }
    }

    #[cfg(test)]
    pub fn submit(&mut self, id: TaskId, job: Job) {
        self.add_task(TaskState::Text(TextTaskState::new(id, job.into()).into()));
    }

    /// A plan for fewer devices may have no room for a task that the first plan had.
    fn fail_oversized_tasks(&mut self) {
        let check = |task: &TextTaskState| {
            let fits = self.limits.kv_cache.check(&task.job, task.job.cached_positions(), 1);
            Some((task.id, fits.err()?))
        };
        for (id, error) in Vec::from_iter(self.waiting.iter().filter_map(check)) {
            self.fail(id, error);
        }
    }

    /// Whether a task may run beside those that do, cache aside.
    fn may_run_with_others(&self, next: &TextTaskState) -> bool {
        let with_next = || self.running.iter().chain([next]);
        let rows: usize = with_next().map(|task| task.job.rows).sum();
        // A task with more rows than were planned for runs alone, and fails alone if it must.
        self.running.is_empty()
            || (self.running.len() < self.limits.max_tasks()
                && self.limits.row_capacity.is_none_or(|capacity| rows <= capacity)
                && with_next().all(|task| task.suspicion.fault.is_none()))
    }

    /// Makes a waiting task a running one.
    fn start(&mut self, index: usize) -> Option<&mut TextTaskState> {
        let mut task = self.waiting.remove(index)?;
        task.shared_memory = !self.running.is_empty();
        self.running.iter_mut().for_each(|other| other.shared_memory = true);
        self.running.push_back(task);
        self.running.back_mut()
    }

    /// Takes a running task off the ranks.
    fn release(&mut self, id: TaskId) -> Option<TextTaskState> {
        let task = self.take_running(id)?;
        self.paged.iter_mut().for_each(|paged| paged.blocks.release(id));
        self.steps.queue(Work::Release(id));
        Some(task)
    }

    /// Takes a running task off the ranks, to resume before any waiting task.
    fn requeue(&mut self, id: TaskId) {
        let Some(mut task) = self.release(id) else { return };
        task.rewind();
        self.waiting.push_front(task);
    }

    fn take_running(&mut self, id: TaskId) -> Option<TextTaskState> {
        self.running.remove(self.running.iter().position(|task| task.id == id)?)
    }

    fn find(&mut self, id: TaskId) -> Option<&mut TextTaskState> {
        self.running.iter_mut().chain(&mut self.waiting).find(|task| task.id == id)
    }

    fn running_task(&self, id: TaskId) -> &TextTaskState {
        self.running.iter().find(|task| task.id == id).expect("a batch has only running tasks")
    }

    fn fail(&mut self, id: TaskId, error: EngineError) {
        self.updates.push((id, TaskUpdate::Failed(error)));
        self.cancel(id);
    }
}

impl Scheduler for TextScheduler {
    fn replan(&mut self, deployment: &Deployment) {
        self.limits = (&deployment.plan).into();
        let model = match &deployment.kind {
            ModelKind::Decoder(model) => Some(&**model),
            ModelKind::Pipeline(_) | ModelKind::Nothing => None,
        };
        self.paged = PagedState::of(&self.limits, model);
    }

    fn add_task(&mut self, task: TaskState) {
        let TaskState::Text(task) = task else { unreachable!("a decoder is given only text") };
        self.waiting.push_back(*task);
    }

    fn task_count(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    fn has_capacity(&self) -> bool {
        self.task_count() < self.limits.max_tasks()
    }

    fn cache_usage(&self) -> Option<CacheUsage> {
        Some(self.paged.as_ref()?.blocks.usage())
    }

    fn replay(&self) -> Option<ReplayProgress> {
        self.running.iter().filter_map(TextTaskState::replay).reduce(ReplayProgress::plus)
    }

    fn cached_tokens(&self, task: &TaskState) -> usize {
        match (task, &self.paged) {
            // Pictures are known by their pixels, which are not decoded yet.
            (TaskState::Text(task), Some(paged)) if task.undecoded_source().is_none() => {
                paged.blocks.cached_tokens(&task.job, &paged.keys_of(task))
            }
            _ => 0,
        }
    }

    fn cancel(&mut self, id: TaskId) {
        if self.release(id).is_none() {
            self.waiting.retain(|task| task.id != id);
        }
    }

    fn is_idle(&self) -> bool {
        let no_tasks = self.waiting.is_empty() && self.running.is_empty();
        no_tasks && self.steps.is_empty()
    }

    fn has_only_new_tokens(&self) -> bool {
        use TaskUpdate::{Drafts, Logprobs, Tokens};
        let mut updates = self.updates.iter().map(|(_, update)| update);
        updates.len() > 0 && updates.all(|it| matches!(it, Drafts(_) | Logprobs(_) | Tokens(_)))
    }

    fn take_updates(&mut self) -> Vec<(TaskId, TaskUpdate)> {
        std::mem::take(&mut self.updates)
    }

    fn schedule(&mut self, now: Instant) -> Option<Work> {
        let computing = self.steps.in_flight().filter(|step| step.runs_the_model).count();
        self.receive_masks();
        if !self.steps.has_unsent() && !self.wait_for_masks(computing > 0) {
            self.sample_held_logits();
            // A pipeline's batch would part if its other tasks went on before these have tokens.
            let is_ending = self.limits.is_pipelined()
                && self.steps.in_flight().next().is_some_and(|step| step.samples_held_logits);
            let has_room = computing + usize::from(is_ending) < self.limits.max_steps_in_flight();
            if !self.steps.has_unsent() && has_room {
                self.fail_oversized_tasks();
                match self.limits.kv_cache {
                    KvCacheBudget::Contiguous { tokens } => self.schedule_per_task(tokens),
                    KvCacheBudget::Paged(_) => self.schedule_spans(),
                }
            }
        }
        self.steps.send(now)
    }

    fn on_step_finished(&mut self, outputs: Vec<TaskOutput>, now: Instant) {
        let Some((step, time)) = self.steps.finish(now, self.limits.is_pipelined()) else { return };
        if let Some(timed) = step.timed {
            self.paged().timings.record(timed, time);
        }
        if let Some(batch) = step.drafts_for {
            return self.on_drafted(&batch, outputs);
        }
        for output in outputs {
            let id = output.task;
            // A step that was sent before the task ended is ignored.
            let Some(task) = self.find(id) else { continue };
            for update in task.on_output(output) {
                if matches!(update, TaskUpdate::Done { .. } | TaskUpdate::Failed(_)) {
                    self.cancel(id);
                }
                self.updates.push((id, update));
            }
        }
    }

    fn on_interrupted(&mut self) {
        self.running.make_contiguous().sort_by_key(|task| task.id);
        while let Some(mut task) = self.running.pop_back() {
            task.rewind();
            self.waiting.push_front(task);
        }
        self.paged.iter_mut().for_each(|it| it.blocks = BlockManager::new(*it.blocks.paging()));
        self.steps = StepQueue::default();
        self.waiting.iter_mut().for_each(|task| task.stale_steps = 0);
    }

    fn on_task_fault(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str) {
        self.blame(tasks, fault, cause);
    }

    fn queue_self_test(&mut self) {
        if self.find(SELF_TEST).is_none() {
            let mut task =
                TextTaskState::new(SELF_TEST, Job::greedy(vec![0], SELF_TEST_TOKENS).into());
            task.suspicion.fault = Some(TaskFault::Crash);
            self.waiting.push_front(task);
        }
    }

    fn take_mask_jobs(&mut self) -> Vec<MaskJob> {
        self.running.iter_mut().filter_map(TextTaskState::take_mask_job).collect()
    }

    fn next_pictures_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        self.start_decoding()
    }

    fn on_pictures_decoded(&mut self, id: TaskId, decoded: &mut Option<DecodedPictures>) {
        self.finish_decoding(id, decoded);
    }

    fn drain_tasks(&mut self) -> Vec<TaskState> {
        self.on_interrupted();
        self.waiting.retain(|task| task.id != SELF_TEST);
        self.waiting.iter_mut().for_each(TextTaskState::drop_decoded_pictures);
        self.waiting.drain(..).map(|task| TaskState::Text(task.into())).collect()
    }
}

#[cfg(test)]
mod tests;
