//! `bench collectives`: checks and times the collectives between the ranks.

use anyhow::Result;
use crynux_protocol::plan::Numerics;

use crate::cli::coordinator::Coordinator;
use crate::cli::options::OutputFormat;
use crate::devices::{DeviceOptions, Replicas};
use crate::engine::{Engine, EngineOptions};
use crate::frontends::bench::{self, CollectiveSweep};
use crate::models::hub::HubOptions;
use crate::planner::numerics_by_name;
use crate::ranks::cluster::{ClusterOptions, RankSetup};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sweep: CollectiveSweep,
    /// reference pins NCCL to its ring, as it does for a model; invariant lets NCCL choose
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_NUMERICS",
        default_value = "reference",
        value_parser = numerics_by_name()
    )]
    numerics: Numerics,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
    #[command(flatten, next_help_heading = "Supervision")]
    engine: EngineOptions,
    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let (program, hub) = (args.engine.rank_program.path(), HubOptions::default());
    let setup = RankSetup { program, hub, models: Vec::new() };
    let Some(coordinator) = Coordinator::lead_or_follow(&args.cluster, &args.devices, setup)?
    else {
        return Ok(());
    };
    let devices = coordinator.discover_devices(Replicas::ONE)?;
    let engine = Engine::start(devices.clone(), &args.engine);
    let report = bench::collectives(&engine, &devices.machine, args.numerics, &args.sweep);
    let report = report.map_err(super::with_exit_code)?;
    args.format.print(&report)?;
    super::check_bytes(report.first_corruption())
}
