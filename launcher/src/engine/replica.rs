//! One group of ranks, with its supervisor, its model and the tasks that are assigned to it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use crynux_protocol::measure::{MeasureRequest, Measurement};
use crynux_protocol::step::{TaskId, Work};

use super::image_decoding::{DecodedPictures, PictureSource};
use super::load_failures::LoadFailures;
use super::masks::MaskJob;
use super::scheduler::{self, Scheduler, TaskState, TaskUpdate};
use super::{DraftCounts, EngineError, EngineOptions, PlannedModel, RankStatus, Status};
use crate::devices::Machine;
use crate::ranks::cluster::Hosts;
use crate::ranks::host::{self, RankEnvironment};
use crate::ranks::supervisor::{
    Action, GroupState, HaltReason, Phase, Supervisor, SupervisorLimits,
};

/// A task joins a group with one more task if that has this much more of its prompt cached. So a
/// long chat stays with its cache.
const CACHED_TOKENS_PER_TASK: usize = 2048;
/// More counts no further, or a long shared prefix would crowd one group while another idles.
const MAX_COUNTED_CACHED_TOKENS: usize = 4 * CACHED_TOKENS_PER_TASK;

pub type MeasureReply = Sender<Result<Vec<Measurement>, EngineError>>;

/// The machine and the rank processes, which all groups share.
pub struct SharedResources {
    pub machine: Machine,
    pub hosts: Hosts,
}

/// The model that the ranks hold or are loading, and the scheduler of its tasks.
struct ActiveModel {
    model: Arc<PlannedModel>,
    scheduler: Box<dyn Scheduler>,
}

/// The tasks of a model that a group could not load.
pub struct OrphanedTasks {
    pub model: Arc<PlannedModel>,
    pub error: EngineError,
    pub tasks: Vec<TaskState>,
}

pub struct Replica {
    index: usize,
    pub slots: Range<usize>,
    /// The supervisor knows every slot of the machine, but only gets plans for this group's.
    pub supervisor: Supervisor,
    active: Option<ActiveModel>,
    /// The first request is the one being measured.
    measure_requests: VecDeque<(MeasureRequest, MeasureReply)>,
    halt: Option<HaltReason>,
    /// Updates from the scheduler of a model that has since been dropped.
    leftover_updates: Vec<(TaskId, TaskUpdate)>,
    orphaned: Vec<OrphanedTasks>,
    pub load_failures: LoadFailures,
    preemptions: u64,
    drafts: DraftCounts,
}

impl Replica {
    pub fn new(index: usize, shared: &SharedResources, options: &EngineOptions) -> Self {
        let EngineOptions { step_timeout, max_restarts, exchange, .. } = *options;
        let limits = SupervisorLimits { step_timeout, max_restarts };
        let slots = shared.machine.slots_of(index);
        let devices = shared.machine.slots.iter().map(|slot| slot.device.clone());
        let mut supervisor = Supervisor::new(devices, limits, exchange, Instant::now());
        if host::is_peer_access_disabled() {
            supervisor.forbid_peer_access();
        }
        for slot in slots.clone() {
            supervisor.set_machine(slot, shared.hosts.machine_of(slot).map(|it| it.name.clone()));
        }
        let (active, measure_requests, halt, leftover_updates, orphaned, load_failures) =
            Default::default();
        Self {
            index,
            slots,
            supervisor,
            active,
            measure_requests,
            halt,
            leftover_updates,
            orphaned,
            load_failures,
            preemptions: 0,
            drafts: DraftCounts::default(),
        }
    }

    pub fn halt(&self) -> Option<&HaltReason> {
        self.halt.as_ref()
    }

    /// Why the group can run nothing, temporarily or for good.
    pub fn outage(&self) -> Option<EngineError> {
        let lost_machine =
            || Some(EngineError::MachineLost(self.supervisor.lost_machine()?.into()));
        self.halt.clone().map(EngineError::Halted).or_else(lost_machine)
    }

    pub fn has_model(&self) -> bool {
        self.active.is_some()
    }

    pub fn has_loaded(&self, model: &Arc<PlannedModel>) -> bool {
        self.supervisor.phase() == Phase::Serving
            && self.active.as_ref().is_some_and(|it| Arc::ptr_eq(&it.model, model))
    }

    pub fn may_load(&self, model: &Arc<PlannedModel>) -> bool {
        self.outage().is_none() && !self.load_failures.contains(model)
    }

    /// The cost of assigning a task for `model` to this group, or `None` if it cannot take one now.
    /// A healthy group is cheapest, then one with less load, then one that has the model.
    pub fn placement_cost(
        &self,
        model: &Arc<PlannedModel>,
        task: &TaskState,
    ) -> Option<impl Ord + use<>> {
        let (load, must_swap) = match &self.active {
            _ if self.outage().is_some() => return None,
            Some(ActiveModel { model: own, scheduler }) if Arc::ptr_eq(own, model) => {
                let tasks = scheduler.has_capacity().then(|| scheduler.task_count())?;
                let cached = scheduler.cached_tokens(task).min(MAX_COUNTED_CACHED_TOKENS);
                ((tasks * CACHED_TOKENS_PER_TASK) as i64 - cached as i64, false)
            }
            Some(it) if !it.scheduler.is_idle() => return None,
            _ => (0, true),
        };
        Some((self.supervisor.state() == GroupState::Recovering, load, must_swap))
    }

    /// Call it only for a model for which [`Self::placement_cost`] is `Some`.
    pub fn add_task(
        &mut self,
        shared: &mut SharedResources,
        model: Arc<PlannedModel>,
        task: TaskState,
    ) {
        match &mut self.active {
            Some(active) if Arc::ptr_eq(&active.model, &model) => active.scheduler.add_task(task),
            _ => self.load_model(shared, model, Some(task)),
        }
    }

    pub fn load_model(
        &mut self,
        shared: &mut SharedResources,
        model: Arc<PlannedModel>,
        first: Option<TaskState>,
    ) {
        let mut scheduler = scheduler::for_deployment(&model.deployment);
        first.into_iter().for_each(|task| scheduler.add_task(task));
        self.active = Some(ActiveModel { model, scheduler });
        self.deploy(shared, "a device that the plan needs was lost");
    }

    pub fn cancel(&mut self, id: TaskId) {
        self.with_scheduler(|scheduler| scheduler.cancel(id));
        self.on_dropped(id);
    }

    fn on_dropped(&mut self, id: TaskId) {
        if self.supervisor.task_dropped(id) {
            self.with_scheduler(|scheduler| scheduler.queue_self_test());
        }
    }

    pub fn take_mask_jobs(&mut self) -> Vec<MaskJob> {
        self.with_scheduler(|scheduler| scheduler.take_mask_jobs()).unwrap_or_default()
    }

    pub fn next_pictures_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        self.with_scheduler(|scheduler| scheduler.next_pictures_to_decode())?
    }

    pub fn on_pictures_decoded(&mut self, id: TaskId, decoded: &mut Option<DecodedPictures>) {
        self.with_scheduler(|scheduler| scheduler.on_pictures_decoded(id, decoded));
    }

    pub fn request_measurement(&mut self, request: MeasureRequest, reply: MeasureReply) {
        match self.active {
            Some(_) => self.measure_requests.push_back((request, reply)),
            None => drop(reply.send(Err(EngineError::Refused("no model is loaded".into())))),
        }
    }

    /// Sends every step that the scheduler allows now. `on_start` gets each task that is started.
    pub fn advance(&mut self, shared: &mut SharedResources, mut on_start: impl FnMut(TaskId)) {
        if let (Phase::Serving, Some(active)) = (self.supervisor.phase(), &self.active) {
            self.load_failures.remove(&active.model);
        }
        while self.supervisor.phase() == Phase::Serving
            && let Some(work) = self.with_scheduler(|it| it.schedule(Instant::now())).flatten()
        {
            if let Work::Prefill { task, .. }
            | Work::Admit { task, .. }
            | Work::Image { task, .. } = &work
            {
                on_start(*task);
            }
            self.apply(shared, |supervisor, now| supervisor.step(work, now));
        }
        if self.supervisor.phase() == Phase::Serving
            && let Some(&(request, _)) = self.measure_requests.front()
        {
            self.apply(shared, |supervisor, now| supervisor.measure(request, now));
        }
    }

    pub fn has_only_new_tokens(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.scheduler.has_only_new_tokens())
    }

    pub fn take_updates(&mut self, shared: &mut SharedResources) -> Vec<(TaskId, TaskUpdate)> {
        let mut updates = std::mem::take(&mut self.leftover_updates);
        updates.extend(self.with_scheduler(|it| it.take_updates()).unwrap_or_default());
        for (id, update) in &updates {
            match update {
                TaskUpdate::Done { .. } | TaskUpdate::Images(_) => {
                    self.apply(shared, |supervisor, now| supervisor.task_finished(*id, now));
                }
                TaskUpdate::Failed(_) => self.on_dropped(*id),
                TaskUpdate::Preempted => self.preemptions += 1,
                TaskUpdate::Drafts(drafts) => self.drafts = self.drafts.plus(*drafts),
                _ => {}
            }
        }
        updates
    }

    pub fn take_orphaned_tasks(&mut self) -> Vec<OrphanedTasks> {
        std::mem::take(&mut self.orphaned)
    }

    /// During an outage, removes the group's tasks with their progress, for another group to
    /// resume.
    pub fn drain_during_outage(&mut self) -> Vec<(Arc<PlannedModel>, TaskState)> {
        let Some(outage) = self.outage() else { return Vec::new() };
        self.fail_measure_requests(&outage);
        let Some(ActiveModel { model, scheduler }) = &mut self.active else { return Vec::new() };
        scheduler.drain_tasks().into_iter().map(|task| (model.clone(), task)).collect()
    }

    /// Gives the supervisor an input, and executes the actions that it returns.
    pub fn apply(
        &mut self,
        shared: &mut SharedResources,
        change: impl FnOnce(&mut Supervisor, Instant) -> Vec<Action>,
    ) {
        let actions = change(&mut self.supervisor, Instant::now());
        self.execute(shared, actions);
    }

    fn execute(&mut self, shared: &mut SharedResources, actions: Vec<Action>) {
        // Actions that call back into the supervisor are deferred until the others are done.
        let (mut losses, mut halt) = (Vec::new(), None);
        for action in actions {
            match action {
                Action::Spawn { slot, numerics, nccl } => {
                    // A lost card could keep CUDA from starting on the others.
                    let usable = self.slots.clone().filter(|&it| !self.supervisor.is_lost(it));
                    let environment =
                        RankEnvironment { numerics, nccl, neighbours: usable.collect() };
                    let failure = shared.hosts.spawn(slot, environment).err();
                    halt =
                        halt.or(failure.map(|error| format!("cannot start rank {slot}: {error}")));
                }
                Action::Send { slot, command } => shared.hosts.send(slot, command),
                Action::Kill { slot } => shared.hosts.kill(slot),
                Action::Probe { slot } => shared.hosts.probe(slot),
                Action::Stepped(outputs) => {
                    self.with_scheduler(|it| it.on_step_finished(outputs, Instant::now()));
                }
                Action::Interrupted => {
                    self.with_scheduler(|it| it.on_interrupted());
                }
                Action::TaskFault { tasks, fault, cause } => {
                    self.with_scheduler(|scheduler| scheduler.on_task_fault(&tasks, fault, &cause));
                }
                Action::Measured(measurements) => {
                    let oldest = self.measure_requests.pop_front();
                    let _ = oldest.map(|(_, reply)| reply.send(Ok(measurements)));
                }
                Action::LoadFailed(why) => self.on_load_failed(shared, why),
                Action::SlotLost { cause, .. } => losses.push(cause),
                Action::Warn(text) => tracing::warn!("{text}"),
                Action::Halt(why) => {
                    self.slots.clone().for_each(|slot| shared.hosts.kill(slot));
                    if shared.machine.replicas > 1 {
                        tracing::warn!("replica {} has stopped for good: {why}", self.index);
                    }
                    self.halt.get_or_insert(why);
                }
            }
        }
        if let Some(why) = halt {
            self.apply(shared, |supervisor, now| {
                supervisor.force_halt(HaltReason::Configuration(why), now)
            });
        } else if !losses.is_empty() {
            self.deploy(shared, &losses.join("; "));
        }
    }

    /// Places the active model on the remaining slots. `loss` says why any slot was lost.
    fn deploy(&mut self, shared: &mut SharedResources, loss: &str) {
        let Some(ActiveModel { model, scheduler }) = &mut self.active else { return };
        let is_lost = |slot| self.supervisor.is_lost(slot);
        let has_all_slots = model.slots(&self.slots).all(|slot| !is_lost(slot));
        match model.place(&shared.machine, self.slots.clone(), is_lost) {
            Ok(deployment) => {
                if !has_all_slots {
                    let ranks = crate::util::units::count(deployment.plan.world_size(), "rank");
                    tracing::warn!("{loss}; going on with {ranks}, which give identical results");
                }
                scheduler.replan(&deployment);
                self.apply(shared, |supervisor, now| supervisor.deploy(deployment, now));
            }
            Err(why) => {
                let halt = HaltReason::DeviceLost(format!("{loss}; {why}"));
                self.apply(shared, |supervisor, now| supervisor.force_halt(halt, now));
            }
        }
    }

    fn with_scheduler<T>(&mut self, action: impl FnOnce(&mut dyn Scheduler) -> T) -> Option<T> {
        self.active.as_mut().map(|active| action(&mut *active.scheduler))
    }

    fn fail_measure_requests(&mut self, error: &EngineError) {
        self.measure_requests.drain(..).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
    }

    /// Drops a model that cannot be loaded, and hands its tasks back to the driver.
    fn on_load_failed(&mut self, shared: &SharedResources, why: String) {
        let Some(ActiveModel { model, mut scheduler }) = self.active.take() else { return };
        if shared.machine.replicas > 1 {
            tracing::warn!("replica {} cannot load the model: {why}", self.index);
        } else if scheduler.task_count() == 0 && self.measure_requests.is_empty() {
            tracing::warn!("the model cannot be loaded: {why}");
        }
        let error = match model.deployment.files().all(|it| it.check().is_ok()) {
            true => EngineError::Refused(why),
            false => EngineError::FilesChanged(why),
        };
        self.fail_measure_requests(&error);
        self.leftover_updates.extend(scheduler.take_updates());
        self.load_failures.record(&model);
        self.orphaned.push(OrphanedTasks { model, error, tasks: scheduler.drain_tasks() });
    }

    pub fn status(&self, shared: &SharedResources) -> Status {
        let (supervisor, deployment) = (&self.supervisor, self.supervisor.deployment());
        let rank_plans = deployment.iter().flat_map(|it| it.plan.ranks.iter().enumerate());
        let ranks = rank_plans.map(|(rank, rank_plan)| {
            let (slot, snapshot) = (rank_plan.slot, shared.hosts.snapshot(rank_plan.slot));
            RankStatus {
                number: self.slots.start + rank,
                replica: self.index,
                machine: shared.hosts.machine_of(slot).map(|member| member.name.clone()),
                device: shared.machine.slots[slot].device.clone(),
                plan: rank_plan.clone(),
                state: supervisor.rank_state(slot),
                restarts: supervisor.rank_restarts(slot),
                pid: snapshot.as_ref().map(|snapshot| snapshot.pid),
                planned_bytes: deployment.map_or(0, |it| it.weight_bytes(rank)),
                weight_bytes: supervisor.weight_bytes(slot),
                peak_rss_bytes: snapshot.and_then(|snapshot| snapshot.peak_resident_bytes),
            }
        });
        Status {
            replica: self.index,
            phase: supervisor.phase(),
            state: supervisor.state(),
            last_fault: supervisor.last_fault(),
            ranks: ranks.collect(),
            groups: Vec::new(),
            deployment: deployment.cloned(),
            restarts: supervisor.restarts(),
            cache: self.active.as_ref().and_then(|active| active.scheduler.cache_usage()),
            preemptions: self.preemptions,
            drafts: self.drafts,
            replay: self.active.as_ref().and_then(|active| active.scheduler.replay()),
            nccl: supervisor.nccl_settings(),
            links: supervisor.link_checks(),
            has_peer_access: supervisor.has_peer_access(),
        }
    }
}
