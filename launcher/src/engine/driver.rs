//! The engine's thread. It owns all state, and assigns tasks from one queue to the groups.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::Once;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use crynux_protocol::links::Transport;
use crynux_protocol::measure::MeasureRequest;
use crynux_protocol::message::{Report, Runtime};
use crynux_protocol::step::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use super::image_decoding::{self, DecodedPictures};
use super::masks::MaskWorkers;
use super::model::LengthLimit;
use super::output_processor::OutputProcessor;
use super::replica::{MeasureReply, OrphanedTasks, Replica, SharedResources};
use super::scheduler::TaskState;
use super::{
    EngineDevices, EngineError, EngineEvent, EngineOptions, PlannedModel, Residency, Status,
    TaskEvent, TimelineObserver,
};
use crate::ranks::cluster::{FollowerEvent, Hosts, Libraries};
use crate::ranks::host::{self, HostEvent};
use crate::ranks::supervisor::{HaltReason, Phase};

const TICK: Duration = Duration::from_millis(50);

pub enum Input {
    Preload(Arc<PlannedModel>),
    Submit(Box<Submission>),
    Cancel(TaskId),
    /// A replica, and the transports that it is not to try.
    Avoid(usize, Vec<Transport>),
    Status(Sender<Status>),
    Measure(MeasureRequest, MeasureReply),
    Observe(Option<TimelineObserver>),
    Subscribe(Sender<EngineEvent>),
    Residency(Arc<PlannedModel>, Sender<Residency>),
    PicturesDecoded(TaskId, DecodedPictures),
    /// Only wakes the engine, since the masks are in their task's state.
    MasksComputed,
    Host(usize, HostEvent),
    Follower(usize, FollowerEvent),
    Stop,
}

pub struct Submission {
    pub model: Arc<PlannedModel>,
    pub task: TaskState,
    pub length_limit: LengthLimit,
    pub outputs: UnboundedSender<TaskEvent>,
}

pub struct Driver {
    shared: SharedResources,
    replicas: Vec<Replica>,
    /// Tasks that wait for a group with spare capacity, or for one that can load their model.
    queue: VecDeque<(Arc<PlannedModel>, TaskState)>,
    output_processor: OutputProcessor,
    mask_workers: MaskWorkers,
    libraries: Libraries,
    observer: Option<TimelineObserver>,
    /// Whether every group has halted.
    has_halted: bool,
    /// Whether any group was serving when subscribers were last told.
    is_serving: bool,
    subscribers: Vec<Sender<EngineEvent>>,
    inputs: Sender<Input>,
}

impl Driver {
    pub fn new(devices: EngineDevices, options: &EngineOptions, inputs: Sender<Input>) -> Self {
        let EngineDevices { machine, leader, .. } = devices;
        if machine.is_cuda() && machine.slots_of(0).len() > 1 {
            // A command may start several engines.
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                host::shared_memory_warning().iter().for_each(|it| tracing::warn!("{it}"))
            });
        }
        let (events, follower_events) = (inputs.clone(), inputs.clone());
        let hosts = Hosts::new(
            machine.clone(),
            leader.as_deref(),
            options.rank_program.path(),
            move |slot, event| drop(events.send(Input::Host(slot, event))),
            move |number, event| drop(follower_events.send(Input::Follower(number, event))),
        );
        let shared = SharedResources { machine, hosts };
        let replicas = (0..shared.machine.replicas).map(|it| Replica::new(it, &shared, options));
        let replicas = replicas.collect();
        let (queue, output_processor, libraries, observer, has_halted, is_serving, subscribers) =
            Default::default();
        Self {
            shared,
            replicas,
            queue,
            output_processor,
            mask_workers: MaskWorkers::default(),
            libraries,
            observer,
            has_halted,
            is_serving,
            subscribers,
            inputs,
        }
    }

    pub fn run(mut self, inputs: &Receiver<Input>) {
        let mut next_tick = Instant::now();
        loop {
            let input = if self.is_waiting() {
                inputs.recv_timeout(next_tick.saturating_duration_since(Instant::now())).ok()
            } else {
                inputs.recv().ok()
            };
            match input {
                Some(Input::Stop) => return,
                Some(input) => self.on_input(input),
                None => {}
            }
            self.dispatch();
            if self.is_waiting() && Instant::now() >= next_tick {
                self.tick();
                self.dispatch();
                next_tick = Instant::now() + TICK;
            }
        }
    }

    fn is_waiting(&self) -> bool {
        self.replicas.iter().any(|replica| replica.supervisor.is_waiting())
    }

    fn tick(&mut self) {
        let observations = self.shared.hosts.observe();
        for replica in self.replicas.iter_mut().filter(|it| it.supervisor.is_waiting()) {
            let own = observations.iter().filter(|(slot, _)| replica.slots.contains(slot));
            let own = own.cloned().collect();
            replica.apply(&mut self.shared, |supervisor, now| supervisor.tick(own, now));
        }
    }

    fn on_input(&mut self, input: Input) {
        match input {
            Input::Preload(model) => {
                let is_free = |it: &&mut Replica| {
                    !it.has_model() && it.halt().is_none() && !it.load_failures.is_recent(&model)
                };
                for replica in self.replicas.iter_mut().filter(is_free) {
                    replica.load_model(&mut self.shared, model.clone(), None);
                }
            }
            Input::Submit(submission) => {
                let Submission { model, task, length_limit, outputs } = *submission;
                if self.output_processor.add(task.id(), outputs, length_limit) {
                    self.queue.push_back((model, task));
                }
            }
            Input::Cancel(id) if self.output_processor.remove(id) => {
                tracing::debug!(task = id, "cancelled");
                self.queue.retain(|(_, task)| task.id() != id);
                self.replicas.iter_mut().for_each(|replica| replica.cancel(id));
            }
            Input::Cancel(_) | Input::MasksComputed | Input::Stop => {}
            Input::Avoid(replica, transports) => {
                self.replicas[replica].supervisor.avoid_transports(&transports)
            }
            Input::Status(reply) => drop(reply.send(self.status())),
            Input::Measure(request, reply) => self.replicas[0].request_measurement(request, reply),
            Input::Observe(observer) => {
                let is_timed = observer.is_some();
                self.observer = observer;
                for replica in &mut self.replicas {
                    replica.apply(&mut self.shared, |it, now| it.set_timed(is_timed, now));
                }
            }
            Input::Subscribe(events) => self.subscribers.push(events),
            Input::Residency(model, reply) => drop(reply.send(self.residency(&model))),
            Input::PicturesDecoded(id, decoded) => {
                let mut decoded = Some(decoded);
                self.replicas.iter_mut().for_each(|it| it.on_pictures_decoded(id, &mut decoded));
            }
            Input::Host(slot, event) => self.on_host_event(slot, event),
            Input::Follower(number, event) => {
                for (slot, event) in self.shared.hosts.on_follower_event(number, event) {
                    self.on_host_event(slot, event);
                }
            }
        }
    }

    fn on_host_event(&mut self, slot: usize, event: HostEvent) {
        if let HostEvent::Report(Report::Opened(runtime)) = &event {
            self.check_libraries(slot, runtime);
        }
        // A benchmark's engine may leave some of a follower's slots out.
        let Some(replica) = self.replicas.iter_mut().find(|it| it.slots.contains(&slot)) else {
            return;
        };
        match event {
            HostEvent::Report(Report::Timed(timeline)) => {
                return self.observer.as_mut().map_or((), |observer| observer(slot, timeline));
            }
            HostEvent::Exited(_) => self.shared.hosts.forget(slot),
            HostEvent::MachineReturned { ref device, .. } => {
                self.shared.machine.slots[slot].device = device.clone();
                replica.load_failures = Default::default();
            }
            _ => {}
        }
        replica.apply(&mut self.shared, |supervisor, now| supervisor.handle(slot, event, now));
    }

    fn check_libraries(&mut self, slot: usize, runtime: &Runtime) {
        let machine = self.shared.hosts.machine_of(slot).map_or("the first machine", |it| &it.name);
        let Err(why) = self.libraries.check(machine, runtime) else { return };
        for replica in self.replicas.iter_mut().filter(|it| it.halt().is_none()) {
            let halt = HaltReason::Configuration(why.clone());
            replica.apply(&mut self.shared, |supervisor, now| supervisor.force_halt(halt, now));
        }
    }

    /// Assigns tasks, sends steps and passes results on, until nothing more can happen now.
    fn dispatch(&mut self) {
        // Waking the front ends takes time, in which the ranks could be running their next step.
        for replica in self.replicas.iter_mut().filter(|it| it.has_only_new_tokens()) {
            replica.advance(&mut self.shared, |id| self.output_processor.mark_admitted(id));
        }
        self.collect_updates();
        loop {
            self.assign_tasks();
            for replica in &mut self.replicas {
                replica.advance(&mut self.shared, |id| self.output_processor.mark_admitted(id));
                for job in replica.take_mask_jobs() {
                    self.mask_workers.spawn(job, &self.inputs);
                }
                while let Some((id, source)) = replica.next_pictures_to_decode() {
                    image_decoding::decode(id, source, &self.inputs);
                }
            }
            if !self.collect_updates() {
                break;
            }
        }
        let is_serving = self.replicas.iter().any(|it| it.supervisor.phase() == Phase::Serving);
        if !std::mem::replace(&mut self.is_serving, is_serving) && is_serving {
            self.broadcast(&EngineEvent::Serving);
        }
        self.fail_queue_if_all_are_down();
    }

    fn broadcast(&mut self, event: &EngineEvent) {
        self.subscribers.retain(|subscriber| subscriber.send(event.clone()).is_ok());
    }

    fn residency(&self, model: &Arc<PlannedModel>) -> Residency {
        let mut working = self.replicas.iter().filter(|replica| replica.outage().is_none());
        match working.clone().any(|replica| replica.has_loaded(model)) {
            true if working.all(|replica| replica.has_loaded(model)) => Residency::All,
            true => Residency::Some,
            false => Residency::None,
        }
    }

    /// Passes updates on, and requeues the tasks of groups that are down. Returns whether there
    /// were any of either, since more tasks may then be assignable.
    fn collect_updates(&mut self) -> bool {
        let mut has_changed = false;
        for replica in &mut self.replicas {
            let now = Instant::now();
            for (id, update) in replica.take_updates(&mut self.shared) {
                self.output_processor.process(id, update, now, || replica.status(&self.shared));
                has_changed = true;
            }
            for task in replica.drain_during_outage().into_iter().rev() {
                self.queue.push_front(task);
                has_changed = true;
            }
        }
        let orphaned = self.replicas.iter_mut().flat_map(Replica::take_orphaned_tasks);
        for orphaned in Vec::from_iter(orphaned) {
            self.requeue_or_fail(orphaned);
            has_changed = true;
        }
        has_changed
    }

    /// Requeues the tasks if another group may still load their model, and fails them otherwise.
    /// The next task for that model then tries every group again.
    fn requeue_or_fail(&mut self, OrphanedTasks { model, error, tasks }: OrphanedTasks) {
        if !self.replicas.iter().any(|replica| replica.has_model() && replica.outage().is_none()) {
            self.broadcast(&EngineEvent::LoadFailed(model.clone()));
        }
        if self.replicas.iter().any(|replica| replica.may_load(&model)) {
            return tasks
                .into_iter()
                .rev()
                .for_each(|it| self.queue.push_front((model.clone(), it)));
        }
        self.replicas.iter_mut().for_each(|replica| replica.load_failures.remove(&model));
        tasks.iter().for_each(|task| self.output_processor.fail(task.id(), error.clone()));
    }

    /// Assigns tasks in order, each to the group with the lowest placement cost.
    fn assign_tasks(&mut self) {
        while let Some((model, task)) = self.queue.front() {
            let has_alternative = self.replicas.iter().any(|replica| replica.may_load(model));
            let candidates = self
                .replicas
                .iter_mut()
                .filter(|it| !(has_alternative && it.load_failures.is_recent(model)));
            let costs = candidates.filter_map(|it| Some((it.placement_cost(model, task)?, it)));
            let Some((_, replica)) = costs.min_by(|one, other| one.0.cmp(&other.0)) else { return };
            let Some((model, task)) = self.queue.pop_front() else { return };
            replica.add_task(&mut self.shared, model, task);
        }
    }

    fn fail_queue_if_all_are_down(&mut self) {
        let outages: Option<Vec<_>> = self.replicas.iter().map(Replica::outage).collect();
        // A lost machine may return, so report that rather than another group's halt.
        let is_final = |outage: &EngineError| matches!(outage, EngineError::Halted(_));
        let Some(outage) = outages.into_iter().flatten().min_by_key(is_final) else { return };
        if let EngineError::Halted(halt) = &outage {
            if !std::mem::replace(&mut self.has_halted, true) {
                self.shared.hosts.stop();
            }
            self.broadcast(&EngineEvent::Halted(halt.clone()));
            self.subscribers.clear();
        }
        self.queue
            .drain(..)
            .for_each(|(_, task)| self.output_processor.fail(task.id(), outage.clone()));
    }

    fn status(&self) -> Status {
        Status::merge(self.replicas.iter().map(|replica| replica.status(&self.shared)).collect())
    }
}
