//! Measurements of this machine, through the engine that runs real tasks.

mod decode;

pub use decode::{DecodeReport, Workload, decode};
