//! `plan`: shows how a model would be placed, without loading it.

use anyhow::{Result, bail, ensure};
use crynux_protocol::plan::Numerics;

use super::options::{ModelChoice, OutputFormat, print};
use crate::devices::{DeviceOptions, OtherMachine, Replicas};
use crate::imagegen::{ImageSize, PipelineConfig, PipelineSpec};
use crate::models::hub::{self, HubOptions};
use crate::planner::{self, PlanError, PlanOptions, PlanReport};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelChoice,
    /// For an image pipeline, the largest image [default: what the model was trained on]
    #[arg(long, value_name = "WxH")]
    size: Option<ImageSize>,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
    #[command(flatten)]
    other: OtherMachine,
    #[command(flatten)]
    replicas: Replicas,
    #[command(flatten, next_help_heading = "Plan")]
    plan: PlanOptions,
    #[command(flatten, next_help_heading = "Models")]
    hub: HubOptions,
}

pub fn main(args: &Args) -> Result<()> {
    args.hub.check_revision(&[&args.model.model])?;
    let machine = args.replicas.divide(args.replicas.discover(&args.devices, &args.other)?)?;
    if hub::is_pipeline(&args.model.model, &args.hub)? {
        args.plan.check_for_images()?;
        let spec = PipelineSpec::new(&args.model.model, args.model.dtype.0, machine.is_cuda());
        let config = PipelineConfig::fetch(&spec, &args.hub)?;
        let size = args.size.unwrap_or_else(|| config.defaults().size);
        let plan = config.plan(size, &machine, &args.plan)?;
        return args.format.print(&PlanReport::of_pipeline(&plan, &config.pipeline, &machine));
    }
    let (description, dtype) = args.model.describe(&machine, &args.plan, &args.hub)?;
    ensure!(args.size.is_none(), "--size is only for image pipelines");
    let options = args.plan.for_model(&description)?;
    let report = |numerics| -> Result<_, PlanError> {
        let options = PlanOptions { numerics, ..options.clone() };
        let plan = planner::plan(&description, dtype, &machine, &options)?;
        Ok(PlanReport::new(&plan, &description, &machine))
    };
    if args.format.json || options.numerics.is_some() {
        return args.format.print(&report(options.numerics)?);
    }
    print_both(report(Some(Numerics::Invariant)), report(Some(Numerics::Reference)))
}

/// Fails only if neither command has a plan.
fn print_both(
    serve: Result<PlanReport, PlanError>,
    node: Result<PlanReport, PlanError>,
) -> Result<()> {
    const SERVE: &str = "serve (invariant numerics)";
    const NODE: &str = "node (reference numerics)";
    let section = |label: &str, report: Result<PlanReport, PlanError>| match report {
        Ok(report) => format!("== {label} ==\n{report}\n"),
        Err(error) => format!("== {label} ==\nno plan: {error}\n"),
    };
    match (serve, node) {
        (Err(serve), Err(node)) if serve.to_string() == node.to_string() => Err(node.into()),
        (Err(serve), Err(node)) => bail!("for {SERVE}, {serve}; and for {NODE}, {node}"),
        (serve, node) => print(&[section(SERVE, serve), section(NODE, node)].join("\n")),
    }
}
