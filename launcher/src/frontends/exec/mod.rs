//! Runs any program once per device, with the variables that torchrun gives it.
//!
//! The `driver` carries out what [`crate::ranks::supervisor::program`] decides, on this machine's
//! `processes` and through each other machine's `follower`.

mod console;
mod driver;
mod environment;
mod error;
mod follower;
mod processes;

pub use driver::run;
pub use environment::{JobOptions, Program};
pub use error::ExecError;
pub use follower::ProgramRole;
