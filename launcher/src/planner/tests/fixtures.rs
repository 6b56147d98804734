//! Models and machines for the planner's tests.

use crynux_protocol::description::Description;
use crynux_protocol::message::Device;
use crynux_protocol::plan::Numerics;
use serde_json::{Value, json};

use crate::devices::{Machine, Platform, Slot};
use crate::models::ModelConfig;
use crate::planner::PlanOptions;

pub const GIB: u64 = 1 << 30;

pub fn describe(config: Value) -> Description {
    ModelConfig::from_json(config.as_object().unwrap()).unwrap().description
}

/// 7 billion parameters, with 32 heads and 8 KV heads.
pub fn dense() -> Description {
    describe(json!({"model_type": "mistral", "sliding_window": null}))
}

pub fn invariant() -> PlanOptions {
    PlanOptions { numerics: Some(Numerics::Invariant), ..PlanOptions::default() }
}

pub fn cards(free_gib: &[u64]) -> Machine {
    let slots = free_gib.iter().enumerate().map(|(index, gib)| Slot {
        device: Device::Cuda { uuid: format!("GPU-{index:08x}-0000") },
        name: "A card".into(),
        free_bytes: gib * GIB,
    });
    Machine { slots: slots.collect(), platform: Platform::Linux, replicas: 1 }
}

pub fn cpu_ranks(ranks: usize, threads: usize) -> Machine {
    let slot = Slot { device: Device::Cpu { threads }, name: "A CPU".into(), free_bytes: 64 * GIB };
    Machine { slots: vec![slot; ranks], platform: Platform::Linux, replicas: 1 }
}
