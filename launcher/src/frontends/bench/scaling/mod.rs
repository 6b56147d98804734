//! What each further rank brings. The `benchmark` measures each arrangement, `split` finds where the
//! ranks' time went, and the `verdict` says why and what to use.

mod analysis;
mod benchmark;
mod chart;
mod html;
mod report;
mod text;
mod time_split;

pub use benchmark::ScalingBenchmark;
pub use report::{ScalingMode, ScalingReport};
