//! Measurements of this machine, through the engine that runs real tasks.

mod decode;
mod shard;
mod workload;

pub use decode::{DecodeReport, decode};
pub use shard::Exchanges;
pub use workload::{BenchError, Workload};
