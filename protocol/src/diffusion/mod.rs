//! Image generation as the ranks see it: networks, and numbers that say what to do with them.

mod job;
mod networks;
mod parameters;
mod pipeline;
mod units;
mod work;

pub use job::*;
pub use networks::*;
pub use parameters::{ADAPTER_DOWN, ADAPTER_UP, Parameter};
pub use pipeline::*;
pub use units::Unit;
pub use work::{Image, ImageOutput, ImageWork, Safety};
