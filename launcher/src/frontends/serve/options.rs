//! The options of `serve`.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use crynux_protocol::description::DType;

use crate::devices::DeviceOptions;
use crate::engine::{EngineOptions, TraceOption};
use crate::models::hub::HubOptions;
use crate::planner::PlanOptions;

/// The most sequences in one request, over all its prompts.
pub const MAX_CHOICES: usize = 16;

pub struct ServeOptions {
    pub models: Vec<String>,
    pub served_names: Vec<String>,
    pub dtype: Option<DType>,
    pub limits: Limits,
    pub devices: DeviceOptions,
    pub plan: PlanOptions,
    pub engine: EngineOptions,
    pub hub: HubOptions,
    pub trace: TraceOption,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Limits {
    /// The most requests in flight, running or waiting. One more is answered with 429
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_MAX_QUEUE",
        value_name = "N",
        default_value_t = 256,
        value_parser = up_to(1024)
    )]
    pub max_queue: usize,

    /// The largest request body, in MiB
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_MAX_BODY_MIB",
        value_name = "N",
        default_value_t = 16,
        value_parser = up_to(64)
    )]
    pub max_body_mib: usize,

    /// The longest prompt [default: the context]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_MAX_PROMPT_TOKENS",
        value_name = "N",
        value_parser = up_to(u32::MAX)
    )]
    pub max_prompt_tokens: Option<usize>,

    /// The most tokens in an answer, whatever a request asks for
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_MAX_OUTPUT_TOKENS",
        value_name = "N",
        default_value_t = 32_768,
        value_parser = up_to(u32::MAX)
    )]
    pub max_output_tokens: usize,

    /// How long SIGTERM waits for the requests in flight
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_DRAIN_TIMEOUT",
        value_name = "SECONDS",
        default_value = "25",
        value_parser = crate::util::units::parse_seconds
    )]
    pub drain_timeout: Duration,
}

impl Limits {
    pub(super) fn max_body_bytes(&self) -> usize {
        self.max_body_mib << 20
    }
}

fn up_to(max: u32) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(max))
}
