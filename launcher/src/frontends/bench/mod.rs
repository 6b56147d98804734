//! Measurements of this machine, through the engine that runs real tasks.

mod collectives;
mod cost;
mod decode;
mod error;
mod scaling;
mod shard;
mod workload;

pub use collectives::{CollectivesReport, Sweep, collectives};
pub use decode::{DecodeReport, decode};
pub use error::BenchError;
pub use scaling::{Arrangement, ScalingReport, Study};
pub use shard::Exchanges;
pub use workload::Workload;

/// The upper one of an even number, of which there must be some.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
