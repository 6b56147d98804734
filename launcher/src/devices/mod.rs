//! The devices that ranks may run on.
//!
//! Cards are listed by NVML or by a saved `nvidia-smi` query, narrowed by `CUDA_VISIBLE_DEVICES`
//! and `--gpus`, and the largest group of one model is selected. From there on a card is known by
//! its UUID alone.

mod card;
mod cpu;
mod cuda_order;
mod details;
mod discovery;
mod error;
mod host_memory;
mod machine;
mod numa;
mod nvml;
mod options;
mod platform;
mod replicas;
mod report;
mod ring;
mod selection;
mod smi_csv;
#[cfg(test)]
mod stub;
mod telemetry;
mod timeout;
mod topology;
mod visibility;

pub use card::Card;
pub use details::{CardDetails, Driver, Pcie, Slowdown, inspect};
pub use error::DeviceError;
pub use host_memory::HostMemory;
pub use machine::{Machine, Platform, Slot, card_uuids};
pub use numa::{Cpus, NumaNode, numa_node};
pub use nvml::{CardHealth, probe_card};
pub use options::{DeviceKind, DeviceOptions, MAX_RANKS, OtherMachine};
pub use replicas::{Replicas, UnevenReplicas};
pub use report::{GpusReport, gpus_report};
pub use ring::ring_order_matters;
pub use selection::Ignored;
pub use telemetry::{Reading, Telemetry};
pub use topology::{Link, PciePath};
