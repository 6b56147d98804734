//! Image generation as the ranks see it: networks, and numbers that say what to do with them.

mod job;
mod networks;
mod parameters;
mod pipeline;
mod stroke;
mod units;

pub use job::*;
pub use networks::*;
pub use parameters::{ADAPTER_DOWN, ADAPTER_UP, Parameter};
pub use pipeline::*;
pub use stroke::{Image, Painted, Safety, Stroke};
pub use units::Unit;
