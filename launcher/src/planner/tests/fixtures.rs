//! Models and machines for the planner's tests.

use crynux_protocol::description::{Attention, DType, Description};
use crynux_protocol::message::Device;
use crynux_protocol::plan::{Numerics, Plan};
use serde_json::{Value, json};

use crate::devices::{HostMemory, Machine, Platform, Slot};
use crate::models::ModelConfig;
use crate::planner::{PlanError, PlanOptions, apply_precision, plan};

pub const GIB: u64 = 1 << 30;

pub fn describe(config: Value) -> Description {
    ModelConfig::from_json(config.as_object().unwrap()).unwrap().description
}

/// 7 billion parameters, with 32 heads and 8 KV heads.
pub fn dense() -> Description {
    describe(json!({"model_type": "mistral", "sliding_window": null}))
}

pub fn with_attention(mut model: Description, change: impl FnMut(&mut Attention)) -> Description {
    model.attentions_mut().for_each(change);
    model
}

pub fn invariant() -> PlanOptions {
    PlanOptions { numerics: Some(Numerics::Invariant), ..PlanOptions::default() }
}

pub fn cards(free_gib: &[u64]) -> Machine {
    let slots = free_gib.iter().enumerate().map(|(index, gib)| Slot {
        architecture: None,
        device: Device::Cuda { uuid: format!("GPU-{index:08x}-0000") },
        name: "A card".into(),
        free_bytes: gib * GIB,
        host: HostMemory { available_bytes: 0, slots: free_gib.len() },
    });
    Machine::new(slots.collect(), Platform::Linux)
}

/// What is free on cards that are sold as 24 GB.
pub fn consumer_cards(number: usize) -> Machine {
    let mut machine = cards(&vec![24; number]);
    machine.slots.iter_mut().for_each(|slot| slot.free_bytes -= GIB / 2);
    machine
}

/// Plans a checkpoint as a command does, with any `--quantize`.
pub fn plan_stored(
    stored: &Description,
    dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    let (model, dtype) = apply_precision(stored.clone(), Some(dtype), dtype, machine, options)?;
    plan(&model, dtype, machine, options)
}

pub fn cpu_ranks(ranks: usize, threads: usize) -> Machine {
    let slot = Slot::cpu("A CPU".into(), threads, 64 * GIB);
    Machine::new(vec![slot; ranks], Platform::Linux)
}
