//! `plan`: shows how a model would be placed, without loading it.

use anyhow::{Result, bail, ensure};
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::Numerics;

use super::options::{ModelChoice, OutputFormat, print};
use crate::devices::{DeviceOptions, Machine, OtherMachine, Replicas};
use crate::engine::{EngineDevices, EngineOptions};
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
    /// Take the links between the GPUs to carry this many GB/s, and do not measure them: about 0.8 for
    /// PCIe 3 x1, 6 for PCIe 4 x4 and 24 for PCIe 4 x16
    #[arg(long, value_name = "GB_PER_S", value_parser = parse_link_speed)]
    link_speed: Option<LinkSpeed>,
    #[command(flatten)]
    replicas: Replicas,
    #[command(flatten, next_help_heading = "Plan")]
    plan: PlanOptions,
    #[command(flatten, next_help_heading = "Models")]
    hub: HubOptions,
    #[command(flatten, next_help_heading = "Measuring the links")]
    engine: EngineOptions,
}

fn parse_link_speed(text: &str) -> Result<LinkSpeed, &'static str> {
    let speed = text.trim().parse().ok().filter(|speed| (0.001..=10_000.0).contains(speed));
    speed
        .map(|gb_per_s: f64| planner::assumed_link_speed(gb_per_s * 1e9))
        .ok_or("it must be a number of GB/s from 0.001 to 10000, such as 0.8")
}

impl Args {
    /// The machine with the links that `serve` would plan for.
    fn with_links(&self, machine: Machine, options: &PlanOptions) -> Result<Machine> {
        if self.link_speed.is_some() {
            ensure!(machine.is_cuda(), "--link-speed is for GPUs; --gpus-from describes some");
        } else if self.other.gpus_from.is_none() {
            let options = options.preferring_invariant(&machine);
            return Ok(EngineDevices::from(machine)
                .with_measured_links(&options, &self.engine)
                .machine);
        }
        Ok(Machine { links: self.link_speed, ..machine })
    }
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
    let for_serve = args.plan.preferring_invariant(&machine);
    let (description, drafter, dtype) =
        args.model.describe_with_drafter(&machine, &for_serve, &args.hub)?;
    let drafter = drafter.as_ref();
    ensure!(args.size.is_none(), "--size is only for image pipelines");
    let mut options = args.plan.for_model(&description)?;
    // The links decide nothing under `reference`.
    if args.format.json && args.link_speed.is_some() {
        options = options.preferring_invariant(&machine);
    }
    let is_one_plan = args.format.json || options.numerics.is_some();
    let numerics = is_one_plan.then(|| options.numerics());
    let machine = args.with_links(machine, &PlanOptions { numerics, ..options.clone() })?;
    let report = |numerics| -> Result<_, PlanError> {
        let options = PlanOptions { numerics, ..options.clone() };
        let plan = planner::plan_with_drafter(&description, drafter, dtype, &machine, &options)?;
        Ok(PlanReport::new(&plan, &description, &machine).with_drafter(&plan, drafter))
    };
    if is_one_plan || machine.architecture_before_ampere().is_some() {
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
