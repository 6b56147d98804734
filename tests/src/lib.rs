//! Helpers for tests that go through the real binaries.

mod binaries;
mod inputs;
mod launch;
mod run;
mod tiny;

pub use inputs::{DISTILGPT2, SMOLLM2, chat_task, fetch, shared, windows_text};
pub use launch::{Finished, Launch};
pub use run::{Mode, Outcome, Run, run_tasks};
pub use tiny::Tiny;
