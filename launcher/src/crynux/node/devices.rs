//! Our engine's share of the devices' memory.
//!
//! The delegate may need all of it, so our ranks end before it gets a task. We know what we need, so
//! the delegate keeps its model while ours fits beside it.

use std::sync::Arc;

use crynux_protocol::plan::Mode;

use super::NodeOptions;
use crate::crynux::delegate::Delegate;
use crate::crynux::task::TaskError;
use crate::devices::Machine;
use crate::engine::{Engine, EngineError, PlannedModel, Residency};
use crate::ranks::supervisor::HaltReason;
use crate::web::status::StatusTracker;

pub struct Devices {
    options: NodeOptions,
    tracker: Option<StatusTracker>,
    /// The measurement with the most free memory. One low reading must not send a model to the
    /// delegate for good.
    roomiest: Result<Machine, TaskError>,
    held: Option<Held>,
    halt: Option<HaltReason>,
    /// False once our ranks have failed beside the delegate, as they do on a card in exclusive mode.
    can_share: bool,
}

struct Held {
    /// The memory that was free before the engine started.
    machine: Machine,
    engine: Engine,
    model: Arc<PlannedModel>,
    is_beside_delegate: bool,
}

/// What a task asks of the devices.
pub struct Request<'a> {
    /// The model as planned for [`Devices::roomiest`].
    pub model: &'a Arc<PlannedModel>,
    /// Whether the task loses nothing under a plan for less memory.
    pub suffices: &'a dyn Fn(&Arc<PlannedModel>) -> bool,
    pub may_unload_delegate: bool,
}

impl Devices {
    /// Nothing may hold memory yet.
    pub fn new(options: NodeOptions) -> Self {
        let roomiest = Machine::discover(&options.devices).map_err(TaskError::execution);
        Self { options, tracker: None, roomiest, held: None, halt: None, can_share: true }
    }

    /// Shows on the status page every engine from now on.
    pub fn show_on(&mut self, tracker: StatusTracker) {
        self.tracker = Some(tracker);
    }

    pub fn roomiest(&self) -> Result<&Machine, TaskError> {
        self.roomiest.as_ref().map_err(Clone::clone)
    }

    /// Why the engine has stopped for good, if it has.
    pub fn halt(&self) -> Option<&HaltReason> {
        self.halt.as_ref()
    }

    /// The model that our ranks hold or are loading.
    pub fn model(&self) -> Option<&Arc<PlannedModel>> {
        self.held.as_ref().map(|held| &held.model)
    }

    /// Returns once the ranks are gone.
    pub fn release(&mut self) {
        self.held = None;
    }

    /// Halts the engine for the rest of this process.
    pub fn stop(&mut self, why: &str) {
        (self.held, self.halt) = (None, Some(HaltReason::Configuration(why.into())));
    }

    /// A worker that the node has just restarted may first see its predecessor's memory in use.
    pub fn measure_if_unused(&mut self, delegate: Option<&Delegate>) {
        if self.held.is_none() && !delegate.is_some_and(Delegate::may_hold_memory) {
            let _ = self.measure();
        }
    }

    /// An engine, and the plan by which it has room for the task. `None` if there is no room
    /// without unloading the delegate, and that is not allowed.
    pub fn acquire(
        &mut self,
        request: &Request,
        mut delegate: Option<&mut Delegate>,
    ) -> Result<Option<(&Engine, Arc<PlannedModel>)>, TaskError> {
        let Request { model, suffices, may_unload_delegate } = *request;
        // A load cannot be stopped, and one that a cancel has left behind may take long.
        self.held.take_if(|held| {
            !held.model.has_results_of(model)
                && held.engine.monitor().residency(&held.model) == Residency::None
        });
        let placed = loop {
            let is_occupied = delegate.as_ref().is_some_and(|it| it.may_hold_memory());
            let (machine, is_beside, loaded) = match &self.held {
                Some(held) => (held.machine.clone(), held.is_beside_delegate, Some(&held.model)),
                None => (self.measure()?, is_occupied, None),
            };
            let anew = model.with_memory_of(&machine);
            let is_same = |it: &PlannedModel| {
                anew.as_ref().is_some_and(|new| new.deployment == it.deployment)
            };
            let loaded =
                loaded.filter(|it| it.has_results_of(model) && suffices(it) || is_same(it));
            let planned = loaded.cloned().or(anew);
            match planned.filter(|it| !is_beside || self.can_share && suffices(it)) {
                Some(planned) => break (machine, planned, is_beside),
                None if is_occupied && !may_unload_delegate => return Ok(None),
                None if self.held.is_none() && !is_occupied => {
                    return Err(TaskError::execution("the devices have too little free memory"));
                }
                None => self.release(),
            }
            delegate.iter_mut().try_for_each(|it| it.unload()).map_err(TaskError::execution)?;
        };
        let (machine, model, is_beside_delegate) = placed;
        let engine = self.held.take().map_or_else(|| self.start(&machine), |held| held.engine);
        let held = self.held.insert(Held { machine, engine, model, is_beside_delegate });
        Ok(Some((&held.engine, held.model.clone())))
    }

    pub fn on_error(&mut self, error: &EngineError) {
        let is_beside = self.held.as_ref().is_some_and(|held| held.is_beside_delegate);
        match error {
            EngineError::Halted(_)
            | EngineError::OutOfMemory(_)
            | EngineError::RepeatedCrash(_)
                if is_beside =>
            {
                tracing::warn!("from now on the delegate is unloaded before a native task");
                self.can_share = false;
            }
            EngineError::Halted(halt) => self.halt = Some(halt.clone()),
            _ => return,
        }
        self.release();
    }

    /// How many GPUs a failed task has used.
    pub fn gpu_count(&self) -> usize {
        let plan = self.model().map(|model| &model.deployment.plan);
        let world_size = plan.filter(|it| it.mode == Mode::TensorParallel).map(|it| it.ranks.len());
        let cards = self.roomiest.as_ref().ok().filter(|machine| machine.is_cuda());
        cards.map_or(0, |machine| world_size.unwrap_or(machine.slots.len()))
    }

    fn measure(&mut self) -> Result<Machine, TaskError> {
        let machine = Machine::discover(&self.options.devices).map_err(TaskError::execution)?;
        let free = |machine: &Machine| machine.slots.iter().map(|it| it.free_bytes).sum::<u64>();
        // Models are opened again for a new measurement, which a small change is not worth.
        let keeps = |best: &Machine| {
            best.slots.len() == machine.slots.len() && free(&machine) <= free(best) / 100 * 101
        };
        if !self.roomiest.as_ref().is_ok_and(keeps) {
            self.roomiest = Ok(machine.clone());
        }
        Ok(machine)
    }

    fn start(&self, machine: &Machine) -> Engine {
        let engine = Engine::start(machine.clone(), &self.options.engine);
        self.tracker.iter().for_each(|tracker| tracker.watch(&engine));
        engine
    }
}
