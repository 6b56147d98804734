//! The engine's thread. It owns all state, and deals tasks from one queue to the groups.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use crynux_protocol::measure::MeasureRequest;
use crynux_protocol::message::{Report, Runtime};
use crynux_protocol::step::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use super::image_decoding::{self, Decoded};
use super::output_processor::Clients;
use super::replica::{Answer, Eviction, Replica, SharedResources};
use super::scheduler::Order;
use super::{
    EngineDevices, EngineError, EngineEvent, EngineOptions, PlannedModel, Residency, Status,
    TaskEvent, TimelineObserver,
};
use crate::ranks::cluster::{FollowerEvent, Hosts, Libraries};
use crate::ranks::host::{self, HostEvent};
use crate::ranks::supervisor::{Halt, Limits, Phase};

const TICK: Duration = Duration::from_millis(50);

pub enum Input {
    Preload(Arc<PlannedModel>),
    Submit(Box<Submission>),
    Cancel(TaskId),
    Status(Sender<Status>),
    Measure(MeasureRequest, Answer),
    Observe(Option<TimelineObserver>),
    Subscribe(Sender<EngineEvent>),
    Residency(Arc<PlannedModel>, Sender<Residency>),
    Decoded(TaskId, Decoded),
    Host(usize, HostEvent),
    Follower(usize, FollowerEvent),
    Stop,
}

pub struct Submission {
    pub model: Arc<PlannedModel>,
    pub order: Order,
    /// Whether the context, and not the client, set the job's length.
    pub shortened: bool,
    pub client: UnboundedSender<TaskEvent>,
}

pub struct Driver {
    shared: SharedResources,
    replicas: Vec<Replica>,
    /// Tasks for which no group has room, or the model.
    queue: VecDeque<(Arc<PlannedModel>, Order)>,
    clients: Clients,
    libraries: Libraries,
    observer: Option<TimelineObserver>,
    /// Once every group has halted.
    has_halted: bool,
    /// Whether any group was serving when subscribers were last told.
    is_serving: bool,
    subscribers: Vec<Sender<EngineEvent>>,
    inputs: Sender<Input>,
}

impl Driver {
    pub fn new(site: EngineDevices, options: &EngineOptions, inputs: Sender<Input>) -> Self {
        let EngineDevices { machine, leader } = site;
        if machine.is_cuda() && machine.slots_of(0).len() > 1 {
            host::shared_memory_warning().inspect(|warning| tracing::warn!("{warning}"));
        }
        let (events, news) = (inputs.clone(), inputs.clone());
        let hosts = Hosts::new(
            machine.clone(),
            leader.as_deref(),
            options.rank_program.path(),
            move |slot, event| drop(events.send(Input::Host(slot, event))),
            move |number, tidings| drop(news.send(Input::Follower(number, tidings))),
        );
        let shared = SharedResources { machine, hosts };
        let limits =
            Limits { step_timeout: options.step_timeout, max_restarts: options.max_restarts };
        let replicas = (0..shared.machine.replicas).map(|it| Replica::new(it, &shared, limits));
        let replicas = replicas.collect();
        let (queue, clients, libraries, observer, has_halted, is_serving, subscribers) =
            Default::default();
        Self {
            shared,
            replicas,
            queue,
            clients,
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
                Some(input) => self.accept(input),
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
        let seen = self.shared.hosts.observe();
        for replica in self.replicas.iter_mut().filter(|it| it.supervisor.is_waiting()) {
            let own = seen.iter().filter(|(slot, _)| replica.slots.contains(slot));
            let own = own.cloned().collect();
            replica.apply(&mut self.shared, |supervisor, now| supervisor.tick(own, now));
        }
    }

    fn accept(&mut self, input: Input) {
        match input {
            Input::Preload(model) => {
                let is_free = |it: &&mut Replica| !it.has_model() && it.halt().is_none();
                for replica in self.replicas.iter_mut().filter(is_free) {
                    replica.make_resident(&mut self.shared, model.clone(), None);
                }
            }
            Input::Submit(submission) => {
                let Submission { model, order, shortened, client } = *submission;
                if self.clients.add(order.id(), client, shortened) {
                    self.queue.push_back((model, order));
                }
            }
            Input::Cancel(id) if self.clients.remove(id) => {
                tracing::debug!(task = id, "cancelled");
                self.queue.retain(|(_, order)| order.id() != id);
                self.replicas.iter_mut().for_each(|replica| replica.cancel(id));
            }
            Input::Cancel(_) | Input::Stop => {}
            Input::Status(reply) => drop(reply.send(self.status())),
            Input::Measure(question, answer) => self.replicas[0].ask(question, answer),
            Input::Observe(observer) => {
                let is_timed = observer.is_some();
                self.observer = observer;
                for replica in &mut self.replicas {
                    replica.apply(&mut self.shared, |it, now| it.set_timed(is_timed, now));
                }
            }
            Input::Subscribe(events) => self.subscribers.push(events),
            Input::Residency(model, reply) => drop(reply.send(self.residency(&model))),
            Input::Decoded(id, decoded) => {
                let mut decoded = Some(decoded);
                self.replicas.iter_mut().for_each(|it| it.supply_pictures(id, &mut decoded));
            }
            Input::Host(slot, event) => self.on_event(slot, event),
            Input::Follower(number, tidings) => {
                for (slot, event) in self.shared.hosts.hear(number, tidings) {
                    self.on_event(slot, event);
                }
            }
        }
    }

    fn on_event(&mut self, slot: usize, event: HostEvent) {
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
            HostEvent::Returned { ref device, .. } => {
                self.shared.machine.slots[slot].device = device.clone();
                replica.refusals = Default::default();
            }
            _ => {}
        }
        replica.apply(&mut self.shared, |supervisor, now| supervisor.handle(slot, event, now));
    }

    fn check_libraries(&mut self, slot: usize, runtime: &Runtime) {
        let machine = self.shared.hosts.machine_of(slot).map_or("the first machine", |it| &it.name);
        let Err(why) = self.libraries.check(machine, runtime) else { return };
        for replica in self.replicas.iter_mut().filter(|it| it.halt().is_none()) {
            let halt = Halt::Configuration(why.clone());
            replica.apply(&mut self.shared, |supervisor, now| supervisor.give_up(halt, now));
        }
    }

    /// Moves tasks on as far as they can go now.
    fn dispatch(&mut self) {
        self.collect();
        loop {
            self.deal();
            for replica in &mut self.replicas {
                replica.advance(&mut self.shared, |id| self.clients.mark_admitted(id));
                while let Some((id, source)) = replica.next_to_decode() {
                    image_decoding::decode(id, source, &self.inputs);
                }
            }
            if !self.collect() {
                break;
            }
        }
        let is_serving = self.replicas.iter().any(|it| it.supervisor.phase() == Phase::Serving);
        if !std::mem::replace(&mut self.is_serving, is_serving) && is_serving {
            self.announce(&EngineEvent::Serving);
        }
        self.give_up_if_all_are_out();
    }

    fn announce(&mut self, event: &EngineEvent) {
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

    /// Passes updates on, and takes back the tasks of groups that are out. Returns whether there
    /// were any of either, and so perhaps something new to deal.
    fn collect(&mut self) -> bool {
        let mut has_changed = false;
        for replica in &mut self.replicas {
            for (id, update) in replica.take_updates(&mut self.shared) {
                self.clients.deliver(id, update, || replica.status(&self.shared));
                has_changed = true;
            }
            for task in replica.evacuate().into_iter().rev() {
                self.queue.push_front(task);
                has_changed = true;
            }
        }
        for eviction in Vec::from_iter(self.replicas.iter_mut().flat_map(Replica::take_evictions)) {
            self.rehouse(eviction);
            has_changed = true;
        }
        has_changed
    }

    /// The tasks fail only if no other group is left to try. The next task then starts afresh.
    fn rehouse(&mut self, Eviction { model, error, orders }: Eviction) {
        if !self.replicas.iter().any(|replica| replica.has_model() && replica.outage().is_none()) {
            self.announce(&EngineEvent::LoadFailed(model.clone()));
        }
        if self.replicas.iter().any(|replica| replica.may_load(&model)) {
            return orders
                .into_iter()
                .rev()
                .for_each(|it| self.queue.push_front((model.clone(), it)));
        }
        self.replicas.iter_mut().for_each(|replica| replica.refusals.forget(&model));
        orders.iter().for_each(|order| self.clients.fail(order.id(), error.clone()));
    }

    /// Tasks start in order, each in the least busy group that can take it.
    fn deal(&mut self) {
        while let Some((model, _)) = self.queue.front() {
            let has_choice = self.replicas.iter().any(|replica| replica.may_load(model));
            let willing =
                self.replicas.iter_mut().filter(|it| !(has_choice && it.refusals.is_fresh(model)));
            let able = willing.filter_map(|it| Some((it.reluctance(model)?, it)));
            let Some((_, replica)) = able.min_by(|one, other| one.0.cmp(&other.0)) else { return };
            let Some((model, order)) = self.queue.pop_front() else { return };
            replica.take(&mut self.shared, model, order);
        }
    }

    fn give_up_if_all_are_out(&mut self) {
        let outages: Option<Vec<_>> = self.replicas.iter().map(Replica::outage).collect();
        // A lost machine may return, so it is the better news.
        let is_final = |outage: &EngineError| matches!(outage, EngineError::Halted(_));
        let Some(outage) = outages.into_iter().flatten().min_by_key(is_final) else { return };
        if let EngineError::Halted(halt) = &outage {
            if !std::mem::replace(&mut self.has_halted, true) {
                self.shared.hosts.stop();
            }
            self.announce(&EngineEvent::Halted(halt.clone()));
            self.subscribers.clear();
        }
        self.queue.drain(..).for_each(|(_, order)| self.clients.fail(order.id(), outage.clone()));
    }

    fn status(&self) -> Status {
        Status::of_all(self.replicas.iter().map(|replica| replica.status(&self.shared)).collect())
    }
}
