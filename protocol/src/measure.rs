//! What ranks measure: their devices, their links, and where a step's time goes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::links::Transport;
use crate::progress::CollectiveKind;
use crate::span::Span;
use crate::step::Work;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MeasureRequest {
    /// For rank 0 alone, since CPU ranks would take each other's bandwidth.
    DeviceLimits,
    /// For every rank.
    CollectiveTest(CollectiveTest),
    /// For every rank.
    HostReads,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measurement {
    DeviceLimits(DeviceLimits),
    CollectiveTest(CollectiveResult),
    HostReads(HostReads),
}

/// The measured limits of a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceLimits {
    pub memory_bytes_per_s: f64,
    /// The speed of a large matmul in the loaded model's dtype.
    pub flops_per_s: f64,
}

/// What a rank's decode passes have read of the experts in host memory, since it was last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostReads {
    pub passes: u64,
    /// The experts that they needed, in the layers that have some in host memory.
    pub needed: u64,
    /// Those of them that were not on the card.
    pub missed: u64,
    /// Those of the missed that then stayed there, each in place of another.
    pub swapped: u64,
    pub bytes: u64,
    /// The time that the copies took.
    pub seconds: f64,
    /// The rate of a plain copy from pinned memory to the card.
    pub link_bytes_per_s: f64,
}

/// One operation on known float32 values, checked and timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CollectiveTest {
    pub operation: CollectiveOp,
    /// The length of a rank's largest buffer. The ranks divide it, if the operation is in pieces.
    pub elements: u64,
    pub repeats: u32,
    /// One that has passed its link check. `None` is the group's own choice.
    pub transport: Option<Transport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectiveResult {
    /// The time of one repeat.
    pub seconds: f64,
    pub wrong_elements: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CollectiveOp {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// Each rank sends to the next while it receives from the one before.
    SendReceive,
    /// An all-reduce in its two halves.
    ReduceScatterAllGather,
}

impl CollectiveOp {
    pub const ALL: [Self; 8] = [
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::SendReceive,
        Self::ReduceScatterAllGather,
    ];

    /// Whether a buffer has an equal piece for each rank.
    pub fn is_in_pieces(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast | Self::SendReceive)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "all-to-all",
            Self::SendReceive => "send-receive",
            Self::ReduceScatterAllGather => "reduce-scatter+all-gather",
        }
    }
}

impl fmt::Display for CollectiveOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A stretch of a device's time, in nanoseconds since 1970 by its machine's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeSpan {
    pub start: u64,
    pub end: u64,
}

impl TimeSpan {
    pub fn nanoseconds(self) -> u64 {
        self.end.saturating_sub(self.start)
    }
}

/// How one rank spent one step. Outside its exchanges it computed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    pub generation: u64,
    pub number: u64,
    pub kind: StepKind,
    pub span: TimeSpan,
    pub exchanges: Vec<TimedExchange>,
}

/// A collective from the rank's entry to its exit, including any wait for its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimedExchange {
    pub kind: CollectiveKind,
    pub bytes: u64,
    pub span: TimeSpan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Prefill,
    Decode,
    Sample,
    Draft,
    #[serde(rename = "paint")]
    Image,
    Admit,
    Copy,
    Release,
}

impl StepKind {
    /// The name in traces and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Sample => "sample",
            Self::Draft => "draft",
            Self::Image => "paint",
            Self::Admit => "admit",
            Self::Copy => "copy",
            Self::Release => "release",
        }
    }
}

impl From<&Work> for StepKind {
    fn from(work: &Work) -> Self {
        match work {
            Work::Prefill { .. } => Self::Prefill,
            Work::Spans(spans) if spans.iter().any(Span::is_prompt) => Self::Prefill,
            Work::Decode(_) | Work::Spans(_) => Self::Decode,
            Work::Sample(_) => Self::Sample,
            Work::Draft(_) => Self::Draft,
            Work::Admit { .. } => Self::Admit,
            Work::Copy(_) => Self::Copy,
            Work::Image { .. } => Self::Image,
            Work::Release(_) => Self::Release,
        }
    }
}
