//! What the supervisor asks of the host, and what it tells the engine.

use crynux_protocol::measure::Measurement;
use crynux_protocol::message::Command;
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::{TaskId, TaskOutput};

use crate::ranks::host::NcclSettings;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Spawn {
        slot: usize,
        numerics: Numerics,
        nccl: NcclSettings,
    },
    Send {
        slot: usize,
        command: Command,
    },
    Kill {
        slot: usize,
    },
    Probe {
        slot: usize,
    },

    /// Every rank has finished the oldest outstanding step.
    Stepped(Vec<TaskOutput>),
    /// The measurement of each rank that was asked, in rank order.
    Measured(Vec<Measurement>),
    /// The generation has ended, and the ranks have dropped their tasks.
    Interrupted,
    /// These tasks were running during a fault that they may have caused.
    TaskFault {
        tasks: Vec<TaskId>,
        fault: TaskFault,
        cause: String,
    },
    /// The model cannot be loaded. The ranks are healthy, and wait for another.
    LoadFailed(String),
    /// The slot will not be used again, and the group waits for a plan without it.
    SlotLost {
        slot: usize,
        cause: String,
    },
    /// Something that the operator should know.
    Warn(String),
    Halt(HaltReason),
}

/// A kind of fault that a task can cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskFault {
    Crash,
    OutOfMemory,
}

/// Why the engine cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HaltReason {
    #[error("{0}")]
    Configuration(String),
    #[error("{0}")]
    RestartsSpent(String),
    #[error("{0}")]
    DeviceLost(String),
    #[error("{0}")]
    BrokenLinks(String),
}
