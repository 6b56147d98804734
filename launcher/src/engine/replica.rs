//! One group of ranks with its supervisor, its model and the tasks that it has been given.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use crynux_protocol::measure::{MeasureRequest, Measurement};
use crynux_protocol::step::{TaskId, Work};

use super::image_decoding::{Decoded, PictureSource};
use super::load_failures::Refusals;
use super::scheduler::{self, Order, Schedule, Update};
use super::{EngineError, PlannedModel, RankStatus, Status};
use crate::devices::Machine;
use crate::ranks::cluster::Hosts;
use crate::ranks::supervisor::{Action, GroupState, Halt, Limits, Phase, Supervisor};

pub type Answer = Sender<Result<Vec<Measurement>, EngineError>>;

/// What the groups share.
pub struct SharedResources {
    pub machine: Machine,
    pub hosts: Hosts,
}

/// The model that the ranks hold, and its tasks.
struct Resident {
    model: Arc<PlannedModel>,
    scheduler: Box<dyn Schedule>,
}

/// The tasks of a model that a group could not load.
pub struct Eviction {
    pub model: Arc<PlannedModel>,
    pub error: EngineError,
    pub orders: Vec<Order>,
}

pub struct Replica {
    index: usize,
    pub slots: Range<usize>,
    /// It knows every slot of the machine, and is only given plans for this group's.
    pub supervisor: Supervisor,
    resident: Option<Resident>,
    /// The first is being measured.
    questions: VecDeque<(MeasureRequest, Answer)>,
    halt: Option<Halt>,
    /// Of tasks whose model has gone.
    last_updates: Vec<(TaskId, Update)>,
    evictions: Vec<Eviction>,
    pub refusals: Refusals,
}

impl Replica {
    pub fn new(index: usize, shared: &SharedResources, limits: Limits) -> Self {
        let slots = shared.machine.slots_of(index);
        let devices = shared.machine.slots.iter().map(|slot| slot.device.clone());
        let mut supervisor = Supervisor::new(devices, limits, Instant::now());
        for slot in slots.clone() {
            supervisor.locate(slot, shared.hosts.machine_of(slot).map(|it| it.name.clone()));
        }
        let (resident, questions, halt, last_updates, evictions, refusals) = Default::default();
        Self {
            index,
            slots,
            supervisor,
            resident,
            questions,
            halt,
            last_updates,
            evictions,
            refusals,
        }
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    /// Why it can run nothing, for now or for good.
    pub fn outage(&self) -> Option<EngineError> {
        let absence = || Some(EngineError::MachineLost(self.supervisor.absence()?.into()));
        self.halt.clone().map(EngineError::Halted).or_else(absence)
    }

    pub fn has_model(&self) -> bool {
        self.resident.is_some()
    }

    pub fn has_loaded(&self, model: &Arc<PlannedModel>) -> bool {
        self.supervisor.phase() == Phase::Serving
            && self.resident.as_ref().is_some_and(|it| Arc::ptr_eq(&it.model, model))
    }

    pub fn may_load(&self, model: &Arc<PlannedModel>) -> bool {
        self.outage().is_none() && !self.refusals.has(model)
    }

    /// How ill a task for `model` would be placed here, or `None` if it cannot be now.
    pub fn reluctance(&self, model: &Arc<PlannedModel>) -> Option<impl Ord + use<>> {
        let (tasks, must_swap) = match &self.resident {
            _ if self.outage().is_some() => return None,
            Some(it) if Arc::ptr_eq(&it.model, model) => {
                it.scheduler.has_room().then(|| (it.scheduler.tasks(), false))?
            }
            Some(it) if !it.scheduler.is_idle() => return None,
            _ => (0, true),
        };
        Some((self.supervisor.state() == GroupState::Recovering, tasks, must_swap))
    }

    /// For a model that [`Self::reluctance`] has allowed.
    pub fn take(&mut self, shared: &mut SharedResources, model: Arc<PlannedModel>, order: Order) {
        match &mut self.resident {
            Some(resident) if Arc::ptr_eq(&resident.model, &model) => {
                resident.scheduler.take(order)
            }
            _ => self.make_resident(shared, model, Some(order)),
        }
    }

    pub fn make_resident(
        &mut self,
        shared: &mut SharedResources,
        model: Arc<PlannedModel>,
        first: Option<Order>,
    ) {
        let mut scheduler = scheduler::for_deployment(&model.deployment);
        first.into_iter().for_each(|order| scheduler.take(order));
        self.resident = Some(Resident { model, scheduler });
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

    pub fn next_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        self.with_scheduler(|scheduler| scheduler.next_to_decode())?
    }

    pub fn supply_pictures(&mut self, id: TaskId, decoded: &mut Option<Decoded>) {
        self.with_scheduler(|scheduler| scheduler.supply_pictures(id, decoded));
    }

    pub fn ask(&mut self, question: MeasureRequest, answer: Answer) {
        match self.resident {
            Some(_) => self.questions.push_back((question, answer)),
            None => drop(answer.send(Err(EngineError::Refused("no model is loaded".into())))),
        }
    }

    /// Sends the ranks all that they can take now. `on_start` hears of each task that they begin.
    pub fn advance(&mut self, shared: &mut SharedResources, mut on_start: impl FnMut(TaskId)) {
        if let (Phase::Serving, Some(resident)) = (self.supervisor.phase(), &self.resident) {
            self.refusals.forget(&resident.model);
        }
        while self.supervisor.phase() == Phase::Serving
            && let Some(work) = self.with_scheduler(|it| it.next_work()).flatten()
        {
            if let Work::Admit { task, .. } | Work::Image { task, .. } = &work {
                on_start(*task);
            }
            self.apply(shared, |supervisor, now| supervisor.step(work, now));
        }
        if self.supervisor.phase() == Phase::Serving
            && let Some(&(question, _)) = self.questions.front()
        {
            self.apply(shared, |supervisor, now| supervisor.measure(question, now));
        }
    }

    pub fn take_updates(&mut self, shared: &mut SharedResources) -> Vec<(TaskId, Update)> {
        let mut updates = std::mem::take(&mut self.last_updates);
        updates.extend(self.with_scheduler(|it| it.take_updates()).unwrap_or_default());
        for (id, update) in &updates {
            match update {
                Update::Done { .. } | Update::ImageOutput(_) => {
                    self.apply(shared, |supervisor, now| supervisor.task_finished(*id, now));
                }
                Update::Failed(_) => self.on_dropped(*id),
                _ => {}
            }
        }
        updates
    }

    pub fn take_evictions(&mut self) -> Vec<Eviction> {
        std::mem::take(&mut self.evictions)
    }

    /// In an outage, its tasks as far as they have come, for another group to go on with.
    pub fn evacuate(&mut self) -> Vec<(Arc<PlannedModel>, Order)> {
        let Some(outage) = self.outage() else { return Vec::new() };
        self.fail_questions(&outage);
        let Some(Resident { model, scheduler }) = &mut self.resident else { return Vec::new() };
        scheduler.take_back().into_iter().map(|order| (model.clone(), order)).collect()
    }

    /// Has the supervisor take something in, and carries out what it decides.
    pub fn apply(
        &mut self,
        shared: &mut SharedResources,
        change: impl FnOnce(&mut Supervisor, Instant) -> Vec<Action>,
    ) {
        let actions = change(&mut self.supervisor, Instant::now());
        self.carry_out(shared, actions);
    }

    fn carry_out(&mut self, shared: &mut SharedResources, actions: Vec<Action>) {
        // What changes the supervisor waits until the rest of its actions are carried out.
        let (mut losses, mut halt) = (Vec::new(), None);
        for action in actions {
            match action {
                Action::Spawn { slot, numerics, transport } => {
                    let failure = shared.hosts.spawn(slot, numerics, transport).err();
                    halt =
                        halt.or(failure.map(|error| format!("cannot start rank {slot}: {error}")));
                }
                Action::Send { slot, command } => shared.hosts.send(slot, command),
                Action::Kill { slot } => shared.hosts.kill(slot),
                Action::Probe { slot } => shared.hosts.probe(slot),
                Action::Stepped(sampled) => {
                    self.with_scheduler(|scheduler| scheduler.stepped(sampled));
                }
                Action::Interrupted => {
                    self.with_scheduler(|it| it.interrupted());
                }
                Action::Blame { tasks, blame, cause } => {
                    self.with_scheduler(|scheduler| scheduler.blame(&tasks, blame, &cause));
                }
                Action::Measured(measurements) => {
                    let asked = self.questions.pop_front();
                    let _ = asked.map(|(_, answer)| answer.send(Ok(measurements)));
                }
                Action::Refused(why) => self.evict(shared, why),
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
            self.apply(shared, |supervisor, now| supervisor.give_up(Halt::Configuration(why), now));
        } else if !losses.is_empty() {
            self.deploy(shared, &losses.join("; "));
        }
    }

    /// Places the resident model on the slots that are left. `loss` says why some may not be.
    fn deploy(&mut self, shared: &mut SharedResources, loss: &str) {
        let Some(Resident { model, scheduler }) = &mut self.resident else { return };
        let is_lost = |slot| self.supervisor.is_lost(slot);
        let is_whole = model.slots(&self.slots).all(|slot| !is_lost(slot));
        match model.place(&shared.machine, self.slots.clone(), is_lost) {
            Ok(deployment) => {
                if !is_whole {
                    let ranks = crate::util::units::count(deployment.plan.world_size(), "rank");
                    tracing::warn!("{loss}; going on with {ranks}, which give the same bytes");
                }
                scheduler.replan(&deployment);
                self.apply(shared, |supervisor, now| supervisor.deploy(deployment, now));
            }
            Err(why) => {
                let halt = Halt::DeviceLost(format!("{loss}; {why}"));
                self.apply(shared, |supervisor, now| supervisor.give_up(halt, now));
            }
        }
    }

    fn with_scheduler<T>(&mut self, action: impl FnOnce(&mut dyn Schedule) -> T) -> Option<T> {
        self.resident.as_mut().map(|resident| action(&mut *resident.scheduler))
    }

    fn fail_questions(&mut self, error: &EngineError) {
        self.questions.drain(..).for_each(|(_, answer)| drop(answer.send(Err(error.clone()))));
    }

    /// Gives up a model that cannot be loaded, and its tasks.
    fn evict(&mut self, shared: &SharedResources, why: String) {
        let Some(Resident { model, mut scheduler }) = self.resident.take() else { return };
        if shared.machine.replicas > 1 {
            tracing::warn!("replica {} cannot load the model: {why}", self.index);
        } else if scheduler.tasks() == 0 && self.questions.is_empty() {
            tracing::warn!("the model cannot be loaded: {why}");
        }
        let error = match model.deployment.weights.files().iter().all(|it| it.check().is_ok()) {
            true => EngineError::Refused(why),
            false => EngineError::FilesChanged(why),
        };
        self.fail_questions(&error);
        self.last_updates.extend(scheduler.take_updates());
        self.refusals.note(&model);
        self.evictions.push(Eviction { model, error, orders: scheduler.take_back() });
    }

    pub fn status(&self, shared: &SharedResources) -> Status {
        let (supervisor, deployment) = (&self.supervisor, self.supervisor.deployment());
        let shares = deployment.iter().flat_map(|it| it.plan.ranks.iter().enumerate());
        let ranks = shares.map(|(rank, share)| {
            let (slot, seen) = (share.slot, shared.hosts.sight(share.slot));
            RankStatus {
                number: self.slots.start + rank,
                replica: self.index,
                machine: shared.hosts.machine_of(slot).map(|member| member.name.clone()),
                device: shared.machine.slots[slot].device.clone(),
                share: share.clone(),
                state: supervisor.rank_state(slot),
                restarts: supervisor.rank_restarts(slot),
                pid: seen.as_ref().map(|seen| seen.pid),
                planned_bytes: deployment.map_or(0, |it| it.weight_bytes(rank)),
                weight_bytes: supervisor.weight_bytes(slot),
                peak_rss_bytes: seen.and_then(|seen| seen.peak_resident_bytes),
            }
        });
        Status {
            replica: self.index,
            phase: supervisor.phase(),
            state: supervisor.state(),
            last_fault: supervisor.last_fault(),
            ranks: ranks.collect(),
            groups: vec![supervisor.state()],
            deployment: deployment.cloned(),
            restarts: supervisor.restarts(),
            transport: supervisor.transport(),
        }
    }
}
