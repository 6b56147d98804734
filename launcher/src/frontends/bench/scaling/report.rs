//! What `bench scaling` finds. These names are its JSON keys.

use std::fmt;

use crynux_protocol::description::DType;
use crynux_protocol::plan::Numerics;
use serde::Serialize;

use crate::frontends::bench::{BenchError, Workload};

pub const VERSION: u32 = 1;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScalingMode {
    #[value(alias = "tensor_parallel")]
    TensorParallel,
    #[value(alias = "device_map")]
    DeviceMap,
    Replicas,
}

#[derive(Debug, Serialize)]
pub struct ScalingReport {
    pub version: u32,
    pub model: String,
    pub device: String,
    pub numerics: Numerics,
    pub dtype: DType,
    #[serde(flatten)]
    pub workload: Workload,
    /// The first point has the fewest ranks that hold the model, and the rest are compared with it.
    pub points: Vec<Point>,
    pub skipped: Vec<Skipped>,
    pub recommended: Recommendations,
    /// The error of the first point that failed while it ran. That point is also in `skipped`.
    #[serde(skip)]
    pub failure: Option<BenchError>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Point {
    pub mode: ScalingMode,
    pub ranks: usize,
    /// How many tasks ran at once.
    pub tasks: usize,
    /// The options that give `run` or `serve` the same plan.
    pub options: String,
    pub prefill: PhaseStats,
    pub decode: PhaseStats,
    pub straggler: Option<Straggler>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct PhaseStats {
    pub tokens_per_s: f64,
    /// The throughput per rank, relative to the first point's.
    pub efficiency: f64,
    /// Present if the efficiency is under 80%.
    pub likely_cause: Option<String>,
    pub ranks: Vec<TimeSplit>,
}

/// A rank's mean step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct TimeSplit {
    pub compute_ms: f64,
    pub communication_ms: f64,
    pub waiting_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Straggler {
    pub rank: usize,
    /// The rank's card's UUID or `cpu`, with its machine if that is another.
    pub device: String,
    /// How many times as long as the others it computes, for the same work.
    pub slowdown: f64,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub mode: ScalingMode,
    pub ranks: usize,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Recommendations {
    pub for_one_task: Recommendation,
    pub for_many_tasks: Recommendation,
}

#[derive(Debug, Serialize)]
pub struct Recommendation {
    pub mode: ScalingMode,
    pub ranks: usize,
    pub options: String,
    /// The speed relative to the first point's.
    pub speed_up: f64,
}

impl Point {
    pub fn phases(&self) -> [(&'static str, &PhaseStats); 2] {
        [("prefill", &self.prefill), ("decode", &self.decode)]
    }
}

impl TimeSplit {
    /// The fractions of the step spent on compute, communication and waiting.
    pub fn shares(self) -> [f64; 3] {
        let parts = [self.compute_ms, self.communication_ms, self.waiting_ms];
        parts.map(|part| part / parts.iter().sum::<f64>().max(f64::MIN_POSITIVE))
    }
}

impl fmt::Display for ScalingMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TensorParallel => "tensor parallel",
            Self::DeviceMap => "device map",
            Self::Replicas => "replicas",
        })
    }
}
