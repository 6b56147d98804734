//! What each further rank brings. The `study` measures each arrangement, `split` finds where the
//! ranks' time went, and the `verdict` says why and what to use.

mod chart;
mod html;
mod report;
mod split;
mod study;
mod text;
mod verdict;

pub use report::{Arrangement, ScalingReport};
pub use study::Study;
