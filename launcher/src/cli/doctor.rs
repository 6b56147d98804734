//! `doctor`: checks the machine, and fails if tasks cannot run on it.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::options::OutputFormat;
use crate::devices::DeviceOptions;
use crate::engine::RankProgram;
use crate::frontends::doctor;
use crate::util::units::parse_seconds;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: OutputFormat,

    /// A rank has four times this long to run its kernel, and a pair of cards twice for its copies
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_STEP_TIMEOUT",
        value_name = "SECONDS",
        default_value = "30",
        value_parser = parse_seconds
    )]
    step_timeout: Duration,

    #[command(flatten)]
    rank_program: RankProgram,

    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let report = doctor::diagnose(&args.devices, &args.rank_program.path(), args.step_timeout);
    args.format.print(&report)?;
    ensure!(report.ok, "tasks cannot run here; the report says why");
    Ok(())
}
