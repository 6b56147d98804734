//! `bench scaling`: throughput by number of ranks.
//!
//! `benchmark` measures each mode, `time_split` finds where the ranks' time went, and `analysis`
//! explains poor scaling and recommends a mode.

mod analysis;
mod benchmark;
mod chart;
mod html;
mod report;
mod text;
mod time_split;

pub use benchmark::ScalingBenchmark;
pub use report::{ScalingMode, ScalingReport};
