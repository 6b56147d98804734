//! Keeps a group of ranks alive. It is a pure state machine: events and the time go in, actions
//! come out, so every ordering of crashes can be tested with no process and no sleep.
//!
//! `lifecycle` moves a group towards serving, `faults` decides how to recover from a failure,
//! `restarts` whether that counts against the budget, and `watchdog` finds ranks that hang.
//! `links` and `ladder` find a way for the ranks to reach each other, and `machines` handles the
//! loss and return of a follower.

mod action;
mod budget;
mod deployment;
mod faults;
mod ladder;
mod lifecycle;
mod links;
mod machines;
pub mod program;
mod rank;
mod restarts;
mod state;
mod status;
mod watchdog;

pub use action::{Action, HaltReason, TaskFault};
pub use budget::RestartBudget;
pub use deployment::{Deployment, ModelKind};
pub use ladder::ExchangeChoice;
pub use restarts::SELF_TEST;
pub use state::{Phase, Supervisor, SupervisorLimits};
pub use status::{Fault, GroupState, RankState};

#[cfg(test)]
mod tests;
