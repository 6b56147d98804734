//! The engine's thread. It owns all state, and carries out what the pure parts decide.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use crynux_protocol::message::Ceilings;
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::{TaskId, Work};
use tokio::sync::mpsc::UnboundedSender;

use super::schedule::{self, Order, Schedule, Update};
use super::{
    Completion, EngineError, EngineOptions, Finish, RankStatus, Seating, Status, TaskEvent,
};
use crate::devices::Machine;
use crate::host::{self, Host, HostEvent};
use crate::supervisor::{Action, Halt, Limits, Phase, Supervisor};

const TICK: Duration = Duration::from_millis(50);
const MAX_TASKS: usize = 4096;

pub enum Input {
    Preload(Arc<Seating>),
    Submit(Box<Submission>),
    Cancel(TaskId),
    Status(Sender<Status>),
    Measure(Sender<Result<Ceilings, EngineError>>),
    AwaitHalt(Sender<Halt>),
    Host(usize, HostEvent),
    Stop,
}

pub struct Submission {
    pub id: TaskId,
    pub model: Arc<Seating>,
    pub order: Order,
    /// Whether the context, and not the client, set the job's length.
    pub shortened: bool,
    pub client: UnboundedSender<TaskEvent>,
}

struct Client {
    events: UnboundedSender<TaskEvent>,
    shortened: bool,
    admitted: Option<Instant>,
    token_times: Vec<Instant>,
}

/// The model that the ranks hold, and its tasks.
struct Resident {
    model: Arc<Seating>,
    scheduler: Box<dyn Schedule>,
}

pub struct Driver {
    machine: Machine,
    host: Host,
    supervisor: Supervisor,
    resident: Option<Resident>,
    /// Tasks that wait for the resident model's to end.
    queue: VecDeque<(TaskId, Arc<Seating>, Order)>,
    clients: BTreeMap<TaskId, Client>,
    measurements: Vec<Sender<Result<Ceilings, EngineError>>>,
    halted: Option<Halt>,
    halt_watchers: Vec<Sender<Halt>>,
}

impl Driver {
    pub fn new(
        machine: Machine,
        numerics: Numerics,
        options: &EngineOptions,
        inputs: Sender<Input>,
    ) -> Self {
        if machine.is_cuda() && machine.slots.len() > 1 {
            host::shared_memory_warning().inspect(|warning| tracing::warn!("{warning}"));
        }
        let program =
            options.rank_program.clone().unwrap_or_else(crate::install::find_rank_program);
        let notify = move |slot, event| drop(inputs.send(Input::Host(slot, event)));
        let limits =
            Limits { step_timeout: options.step_timeout, max_restarts: options.max_restarts };
        let devices = machine.slots.iter().map(|slot| slot.device.clone());
        Self {
            supervisor: Supervisor::new(devices, limits, Instant::now()),
            host: Host::new(machine.clone(), program, numerics, notify),
            machine,
            resident: None,
            queue: VecDeque::new(),
            clients: BTreeMap::new(),
            measurements: Vec::new(),
            halted: None,
            halt_watchers: Vec::new(),
        }
    }

    pub fn run(mut self, inputs: &Receiver<Input>) {
        let mut next_tick = Instant::now();
        loop {
            let input = if self.supervisor.is_waiting() {
                inputs.recv_timeout(next_tick.saturating_duration_since(Instant::now())).ok()
            } else {
                inputs.recv().ok()
            };
            match input {
                Some(Input::Stop) => return,
                Some(input) => self.accept(input),
                None => {}
            }
            self.dispatch();
            if self.supervisor.is_waiting() && Instant::now() >= next_tick {
                let actions = self.supervisor.tick(self.host.observe(), Instant::now());
                self.perform(actions);
                self.dispatch();
                next_tick = Instant::now() + TICK;
            }
        }
    }

    fn accept(&mut self, input: Input) {
        match input {
            Input::Preload(model) if self.resident.is_none() && self.halted.is_none() => {
                self.make_resident(model)
            }
            Input::Preload(_) | Input::Stop => {}
            Input::Submit(submission) => self.enqueue(*submission),
            Input::Cancel(id) if self.clients.remove(&id).is_some() => {
                tracing::debug!(task = id, "cancelled");
                self.queue.retain(|(queued, ..)| *queued != id);
                self.with_scheduler(|scheduler| scheduler.cancel(id));
            }
            Input::Cancel(_) => {}
            Input::Status(reply) => drop(reply.send(self.status())),
            Input::Measure(reply) if self.resident.is_some() => self.measurements.push(reply),
            Input::Measure(reply) => {
                drop(reply.send(Err(EngineError::Refused("no model is loaded".into()))))
            }
            Input::AwaitHalt(reply) => match &self.halted {
                Some(halt) => drop(reply.send(halt.clone())),
                None => self.halt_watchers.push(reply),
            },
            Input::Host(slot, event) => {
                if matches!(event, HostEvent::Exited(_)) {
                    self.host.forget(slot);
                }
                let actions = self.supervisor.handle(slot, event, Instant::now());
                self.perform(actions);
            }
        }
    }

    fn enqueue(&mut self, Submission { id, model, order, shortened, client: events }: Submission) {
        let full = (self.clients.len() >= MAX_TASKS).then_some(EngineError::QueueFull(MAX_TASKS));
        if let Some(refusal) = self.halted.clone().map(EngineError::Halted).or(full) {
            return drop(events.send(TaskEvent::Ended(Err(refusal))));
        }
        self.clients
            .insert(id, Client { events, shortened, admitted: None, token_times: Vec::new() });
        self.queue.push_back((id, model, order));
    }

    /// Moves tasks on as far as they can go now.
    fn dispatch(&mut self) {
        self.deliver();
        while let Some((id, model, order)) = self.queue.pop_front() {
            match &mut self.resident {
                Some(resident) if Arc::ptr_eq(&resident.model, &model) => {
                    resident.scheduler.take(id, order)
                }
                resident => {
                    let is_busy =
                        resident.as_ref().is_some_and(|resident| !resident.scheduler.is_idle());
                    self.queue.push_front((id, model.clone(), order));
                    if is_busy {
                        break;
                    }
                    self.make_resident(model);
                }
            }
        }
        while self.supervisor.phase() == Phase::Serving
            && let Some(work) = self.with_scheduler(|it| it.next_work()).flatten()
        {
            if let Work::Admit { task, .. } | Work::Paint { task, .. } = &work
                && let Some(client) = self.clients.get_mut(task)
            {
                client.admitted.get_or_insert_with(Instant::now);
            }
            let actions = self.supervisor.step(work, Instant::now());
            self.perform(actions);
        }
        if self.supervisor.phase() == Phase::Serving && !self.measurements.is_empty() {
            let actions = self.supervisor.measure(Instant::now());
            self.perform(actions);
        }
        self.deliver();
    }

    fn make_resident(&mut self, model: Arc<Seating>) {
        let scheduler = schedule::for_deployment(&model.deployment);
        self.resident = Some(Resident { model, scheduler });
        self.deploy("a device that the plan needs was lost");
    }

    /// Places the resident model on the slots that are left. `loss` says why some may not be.
    fn deploy(&mut self, loss: &str) {
        let Some(resident) = &mut self.resident else { return };
        match resident.model.place(&self.machine, |slot| self.supervisor.is_lost(slot)) {
            Ok(deployment) => {
                if deployment.plan != resident.model.deployment.plan {
                    let ranks = crate::units::count(deployment.plan.world_size(), "rank");
                    tracing::warn!("{loss}; going on with {ranks}, which give the same bytes");
                }
                resident.scheduler.replan(&deployment);
                let actions = self.supervisor.deploy(deployment, Instant::now());
                self.perform(actions);
            }
            Err(why) => {
                let actions = self
                    .supervisor
                    .give_up(Halt::DeviceLost(format!("{loss}; {why}")), Instant::now());
                self.perform(actions);
            }
        }
    }

    fn perform(&mut self, actions: Vec<Action>) {
        // What changes the supervisor waits until the rest of its actions are carried out.
        let (mut losses, mut halt) = (Vec::new(), None);
        for action in actions {
            match action {
                Action::Spawn { slot, transport } => {
                    let failure = self.host.spawn(slot, transport).err();
                    halt =
                        halt.or(failure.map(|error| format!("cannot start rank {slot}: {error}")));
                }
                Action::Send { slot, command } => self.host.send(slot, &command),
                Action::Kill { slot } => self.host.kill(slot),
                Action::Probe { slot } => self.host.probe(slot),
                Action::Stepped(sampled) => {
                    self.with_scheduler(|scheduler| scheduler.stepped(sampled));
                }
                Action::Interrupted => {
                    self.with_scheduler(|it| it.interrupted());
                }
                Action::Blame { tasks, blame, cause } => {
                    self.with_scheduler(|scheduler| scheduler.blame(&tasks, blame, &cause));
                }
                Action::Measured(ceilings) => self.answer_measurements(&Ok(ceilings)),
                Action::Refused(why) => {
                    if self.clients.is_empty() {
                        tracing::warn!("the model cannot be loaded: {why}");
                    }
                    self.evict(&EngineError::Refused(why));
                }
                Action::SlotLost { cause, .. } => losses.push(cause),
                Action::Warn(text) => tracing::warn!("{text}"),
                Action::Halt(halt) => self.halt(halt),
            }
        }
        if let Some(why) = halt {
            let actions = self.supervisor.give_up(Halt::Configuration(why), Instant::now());
            self.perform(actions);
        } else if !losses.is_empty() {
            self.deploy(&losses.join("; "));
        }
    }

    fn with_scheduler<T>(&mut self, action: impl FnOnce(&mut dyn Schedule) -> T) -> Option<T> {
        self.resident.as_mut().map(|resident| action(&mut *resident.scheduler))
    }

    fn answer_measurements(&mut self, answer: &Result<Ceilings, EngineError>) {
        self.measurements.drain(..).for_each(|reply| drop(reply.send(answer.clone())));
    }

    /// Fails the resident model's tasks, and forgets the model.
    fn evict(&mut self, error: &EngineError) {
        self.with_scheduler(|scheduler| scheduler.fail_all(error));
        self.deliver();
        self.answer_measurements(&Err(error.clone()));
        self.resident = None;
    }

    fn halt(&mut self, halt: Halt) {
        self.host.stop();
        let halt = self.halted.get_or_insert(halt).clone();
        let error = EngineError::Halted(halt.clone());
        self.evict(&error);
        self.queue.clear();
        for client in std::mem::take(&mut self.clients).into_values() {
            let _ = client.events.send(TaskEvent::Ended(Err(error.clone())));
        }
        self.halt_watchers.drain(..).for_each(|watcher| drop(watcher.send(halt.clone())));
    }

    fn deliver(&mut self) {
        for (id, update) in self.with_scheduler(|it| it.take_updates()).unwrap_or_default() {
            let Some(mut client) = self.clients.remove(&id) else { continue };
            let now = Instant::now();
            let event = match update {
                Update::Odds(odds) => TaskEvent::Odds(odds),
                Update::Tokens(tokens) => {
                    client.token_times.push(now);
                    TaskEvent::Tokens(tokens)
                }
                Update::Searched => {
                    client.token_times.push(now);
                    self.clients.insert(id, client);
                    continue;
                }
                Update::Failed(error) => TaskEvent::Ended(Err(error)),
                Update::Denoised(strides) => {
                    client.token_times.push(now);
                    TaskEvent::Denoised(strides)
                }
                Update::Painted(images) => {
                    TaskEvent::Ended(Ok(Completion { images, ..self.completion(&mut client) }))
                }
                Update::Done { rows, finish, digest, logits } => TaskEvent::Ended(Ok(Completion {
                    rows,
                    finish: match finish {
                        Finish::MaxNewTokens if client.shortened => Finish::Context,
                        finish => finish,
                    },
                    logits_sha256: digest,
                    logits,
                    ..self.completion(&mut client)
                })),
            };
            let goes_on = !matches!(event, TaskEvent::Ended(_));
            let _ = client.events.send(event);
            if goes_on {
                self.clients.insert(id, client);
            }
        }
    }

    /// With the task's times, and nothing that it made.
    fn completion(&self, client: &mut Client) -> Completion {
        Completion {
            images: Vec::new(),
            rows: Vec::new(),
            finish: Finish::EndToken,
            logits_sha256: None,
            logits: Vec::new(),
            admitted: client.admitted.unwrap_or_else(Instant::now),
            token_times: std::mem::take(&mut client.token_times),
            status: self.status(),
        }
    }

    fn status(&self) -> Status {
        let deployment = self.supervisor.deployment().cloned();
        let ranks = deployment.iter().flat_map(|deployment| &deployment.plan.ranks).map(|rank| {
            let child = self.host.child(rank.slot);
            RankStatus {
                device: self.machine.slots[rank.slot].device.clone(),
                state: self.supervisor.rank_state(rank.slot),
                restarts: self.supervisor.rank_restarts(rank.slot),
                pid: child.map(host::Child::pid),
                weight_bytes: self.supervisor.weight_bytes(rank.slot),
                peak_rss_bytes: child.and_then(host::Child::peak_resident_bytes),
            }
        });
        let ranks = ranks.collect();
        Status {
            phase: self.supervisor.phase(),
            state: self.supervisor.state(),
            last_fault: self.supervisor.last_fault(),
            deployment,
            ranks,
            restarts: self.supervisor.restarts(),
            transport: self.supervisor.transport(),
        }
    }
}
