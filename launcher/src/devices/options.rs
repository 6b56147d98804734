//! The command-line options that select devices.

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
pub use crynux_protocol::links::MAX_RANKS;

use super::Platform;

const MAX_THREADS: usize = 1024;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct DeviceOptions {
    /// Where ranks run
    #[arg(long, env = "CRYNUX_LAUNCH_DEVICE", value_enum, default_value_t, ignore_case = true)]
    pub device: DeviceKind,

    /// Start N CPU ranks (1 by default), or use the first N selected GPUs; at most 64
    #[arg(long, env = "CRYNUX_LAUNCH_RANKS", value_name = "N", value_parser = up_to(MAX_RANKS))]
    pub ranks: Option<usize>,

    /// Threads per CPU rank, at most 1024 [default: the usable cores, divided among the ranks]
    #[arg(long, env = "CRYNUX_LAUNCH_THREADS", value_name = "N", value_parser = up_to(MAX_THREADS))]
    pub threads: Option<usize>,

    /// Put all of --ranks on the first selected GPU; slow, and meant for testing
    #[arg(long, env = "CRYNUX_LAUNCH_SHARE_GPU", value_parser = BoolishValueParser::new())]
    pub share_gpu: bool,

    /// Choose among these GPUs only: nvidia-smi's indices, ranges or UUIDs, as in 0,2-3
    #[arg(long, env = "CRYNUX_LAUNCH_GPUS", value_name = "LIST")]
    pub gpus: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceKind {
    /// The selected GPUs, or the CPU where there is no NVIDIA driver
    #[default]
    Auto,
    /// The selected GPUs, or an error
    Cuda,
    /// CPU processes
    Cpu,
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct OtherMachine {
    /// Ask about another machine: the saved output of `nvidia-smi --format=csv
    /// --query-gpu=index,uuid,name,utilization.gpu,memory.used,memory.total` (- is stdin)
    #[arg(long, env = "CRYNUX_LAUNCH_GPUS_FROM", value_name = "FILE")]
    pub gpus_from: Option<PathBuf>,

    /// Apply this platform's rules [default: this machine's]
    #[arg(long, env = "CRYNUX_LAUNCH_PLATFORM", value_enum, ignore_case = true)]
    pub platform: Option<Platform>,
}

pub(super) fn up_to(limit: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit as u64)
}
