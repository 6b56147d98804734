//! Helpers for tests that go through the real binaries.

mod binaries;
mod cpu_group;
pub mod injection;
mod inputs;
mod launch;
mod process;
pub mod python;
mod random;
mod run;
mod served;
pub mod stand_in_node;
mod tiny;
mod weights;

pub use binaries::{build_id, build_library, launcher, rank_program, workspace};
pub use cpu_group::CpuGroup;
pub use inputs::{
    DISTILGPT2, SHALLOW_LAYERS, SMOLLM2, chat_task, f32_safetensors, fetch, json_file,
    shallow_smollm2, shared, windows_text, write_program,
};
pub use launch::{Finished, Launch, Running};
pub use process::{Footprint, Process, holds_within};
pub use random::Random;
pub use run::{Mode, Outcome, Run, assert_outcomes, assert_same_outcomes, run_tasks, run_tasks_in};
pub use served::{Reply, Served};
pub use tiny::Tiny;
pub use weights::same_weights;
