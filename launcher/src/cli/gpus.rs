//! `gpus`: shows which GPUs are selected, and why.

use anyhow::Result;

use super::options::OutputFormat;
use crate::devices::{DeviceOptions, OtherMachine, gpus_report};
use crate::planner::PlanOptions;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
    #[command(flatten)]
    other: OtherMachine,
    #[command(flatten, next_help_heading = "Plan")]
    plan: PlanOptions,
}

pub fn main(args: &Args) -> Result<()> {
    args.format.print(&gpus_report(&args.devices, &args.other, args.plan.allows_tensor_parallel())?)
}
