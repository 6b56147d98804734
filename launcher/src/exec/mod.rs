//! Runs any program once per device, with the variables that torchrun gives it.
//!
//! The `driver` carries out what [`crate::supervisor::program`] decides.

mod console;
mod driver;
mod environment;

pub use driver::{ExecError, Program, run};
