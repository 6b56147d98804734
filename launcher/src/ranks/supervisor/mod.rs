//! Keeps a group of ranks alive. It is a pure state machine: events and the time go in, actions
//! come out, so every ordering of crashes can be tested with no process and no sleep.
//!
//! `forming` moves a group towards serving, `faults` decides what a failure costs, `restarts`
//! whether it counts against the budget, and `watchdog` finds the ranks that have stopped without
//! saying so. `machines` has what only several can do.

mod action;
mod budget;
mod deployment;
mod faults;
mod lifecycle;
mod machines;
pub mod program;
mod rank;
mod restarts;
mod state;
mod status;
mod watchdog;

pub use action::{Action, Halt, TaskFault};
pub use budget::RestartBudget;
pub use deployment::{Deployment, ModelKind};
pub use restarts::SELF_TEST;
pub use state::{Limits, Phase, Supervisor};
pub use status::{GroupState, RankState};

#[cfg(test)]
mod tests;
