//! Measurements of this machine, through the engine that runs real tasks, and of a running server.

mod collectives;
mod decode;
mod error;
mod host_reads;
mod rig;
mod scaling;
mod serve;
mod shard;
mod speculation;
mod workload;

pub use collectives::{CollectiveSweep, CollectivesReport, collectives};
pub use decode::{DecodeReport, decode};
pub use error::BenchError;
pub use rig::{RigBenchmark, RigReport};
pub use scaling::{ScalingBenchmark, ScalingMode, ScalingReport};
pub use serve::{ApiClient, ApiUrl, Load, ServeBenchError, ServeReport, serve};
pub use shard::ShardExchanges;
pub use speculation::{Speculating, SpeculationReport};
pub use workload::Workload;

/// Takes the upper middle value of an even count. `values` must not be empty.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
