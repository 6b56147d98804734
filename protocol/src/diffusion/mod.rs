//! Image generation as the ranks see it: the networks, and the coefficients of each denoising step.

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
