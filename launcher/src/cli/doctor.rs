use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::options::Format;
use crate::devices::DeviceOptions;
use crate::engine::parse_seconds;
use crate::{doctor, install};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,

    /// A rank has four times this long to run its kernel, and a pair of cards twice for its copies
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_STEP_TIMEOUT",
        value_name = "SECONDS",
        default_value = "30",
        value_parser = parse_seconds
    )]
    step_timeout: Duration,

    /// The program that ranks run [default: crynux-rank, beside this one or from `setup`]
    #[arg(long, env = "CRYNUX_LAUNCH_RANK_PROGRAM", value_name = "FILE", hide_short_help = true)]
    rank_program: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let program = args.rank_program.clone().unwrap_or_else(install::find_rank_program);
    let report = doctor::examine(&args.devices, &program, args.step_timeout);
    args.format.print(&report)?;
    ensure!(report.ok, "tasks cannot run here; the report says why");
    Ok(())
}
