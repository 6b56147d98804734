//! An engine in this process, with real CPU ranks.

use std::time::Duration;

use crynux_launch::devices::{DeviceKind, DeviceOptions, Machine};
use crynux_launch::engine::{Engine, EngineOptions, Status};
use crynux_launch::models::hub::HubOptions;
use crynux_launch::planner::{ModeChoice, PlanOptions};
use crynux_launch::text::llm::Llm;
use crynux_protocol::description::DType;
use crynux_protocol::plan::Numerics;

use crate::{Mode, Process, rank_program};

pub struct CpuGroup {
    pub engine: Engine,
    machine: Machine,
    mode: ModeChoice,
}

impl CpuGroup {
    /// Ranks of one thread each, whose restarts never run out.
    pub fn start(ranks: usize, mode: Mode, step_timeout: Duration) -> Self {
        let devices = DeviceOptions {
            device: DeviceKind::Cpu,
            ranks: Some(ranks),
            threads: Some(1),
            ..Default::default()
        };
        let machine = Machine::discover(&devices).unwrap();
        let mode = match mode {
            Mode::DeviceMap => ModeChoice::DeviceMap,
            Mode::TensorParallel => ModeChoice::TensorParallel,
        };
        let options = EngineOptions {
            exchange: Default::default(),
            step_timeout,
            max_restarts: u32::MAX,
            rank_program: rank_program().into(),
        };
        Self { engine: Engine::start(machine.clone(), &options), machine, mode }
    }

    /// In float32 under `reference`, on every rank.
    pub fn open(&self, model: &str) -> Llm {
        self.open_as(model, DType::Float32, Numerics::Reference)
    }

    pub fn open_as(&self, model: &str, dtype: DType, numerics: Numerics) -> Llm {
        self.open_with(model, dtype, PlanOptions { numerics: Some(numerics), ..Default::default() })
    }

    /// The mode is the group's, whatever `plan` says.
    pub fn open_with(&self, model: &str, dtype: DType, plan: PlanOptions) -> Llm {
        let plan = PlanOptions { mode: self.mode, ..plan };
        let llm = Llm::open(model, Some(dtype), &self.machine, &plan, &HubOptions::default());
        let llm = llm.unwrap_or_else(|error| panic!("{model}: {error}"));
        assert_eq!(llm.model.plan().world_size(), self.machine.slots.len());
        llm
    }

    pub fn status(&self) -> Status {
        self.engine.status().unwrap()
    }

    /// By rank. None may be between two processes.
    pub fn ranks(&self) -> Vec<Process> {
        let ranks = self.status().ranks.into_iter();
        ranks.map(|rank| Process(rank.pid.expect("every rank has a process"))).collect()
    }
}
