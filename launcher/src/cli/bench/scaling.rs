//! `bench scaling`: measures throughput by number of ranks, and writes an HTML report.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cli::options::{ModelChoice, OutputFormat, SharedOptions};
use crate::cli::run::check_destination;
use crate::devices::Replicas;
use crate::frontends::bench::{ScalingBenchmark, ScalingMode, Workload};
use crate::planner::ModeChoice;
use crate::ranks::cluster::ClusterOptions;
use crate::util::atomic_file::write_atomically;

#[derive(clap::Args)]
#[command(mut_arg("mode", |it| it.hide(true)), mut_arg("tp_fallback", |it| it.hide(true)))]
pub struct Args {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    workload: Workload,
    /// Which parallel modes to measure [default: all]
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    modes: Vec<ScalingMode>,
    /// Where to write the HTML report
    #[arg(long, value_name = "FILE", default_value = "scaling.html")]
    html: PathBuf,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    shared: SharedOptions,
    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let Args { model, workload, modes, html, format, shared, cluster } = args;
    ensure!(shared.plan.mode == ModeChoice::Auto, "--modes chooses what is measured, not --mode");
    let Some(coordinator) = shared.lead_or_follow(cluster, Vec::new())? else { return Ok(()) };
    check_destination(html, "the report")?;
    let devices = coordinator.discover_devices(Replicas::ONE)?;
    let (description, dtype) = model.describe(&devices.machine, &shared.plan, &shared.hub)?;
    let plan = super::plain_steps_only(&shared.plan)?.for_model(&description)?;
    let benchmark = ScalingBenchmark {
        name: &model.model,
        description,
        dtype,
        devices,
        workload: *workload,
        plan: &plan,
        engine: &shared.engine,
    };
    let report = benchmark.run(modes).map_err(super::with_exit_code)?;
    let written = write_atomically(html, report.to_html().as_bytes());
    format.print(&report)?;
    written.with_context(|| format!("cannot write {}", html.display()))?;
    tracing::info!("the HTML report is in {}", html.display());
    report.failure.map_or(Ok(()), |error| Err(super::with_exit_code(error)))
}
