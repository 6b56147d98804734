//! `bench report`: measures this machine in a few minutes, and prints Markdown to share.

use std::path::Path;

use anyhow::Result;

use crate::cli::options::{DEFAULT_MODEL, DTypeChoice, ModelChoice, OutputFormat};
use crate::devices::{DeviceOptions, Machine};
use crate::engine::EngineOptions;
use crate::frontends::bench::{RigBenchmark, Workload};
use crate::models::hub::HubOptions;
use crate::planner::PlanOptions;

/// It fits one card of 24 GB, and its figures can be compared with the manual's.
const MODEL_FOR_CARDS: &str = "Qwen/Qwen3-8B";

#[derive(clap::Args)]
#[command(mut_arg("mode", |it| it.hide(true)), mut_arg("tp_fallback", |it| it.hide(true)))]
pub struct Args {
    /// The model whose shape is run; only its configuration is fetched [default: Qwen/Qwen3-8B, or
    /// SmolLM2-135M on the CPU]
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// float32, float16, bfloat16, or auto for the checkpoint's own
    #[arg(long, value_name = "D", default_value = "auto")]
    dtype: DTypeChoice,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
    #[command(flatten, next_help_heading = "Plan")]
    plan: PlanOptions,
    #[command(flatten, next_help_heading = "Supervision")]
    engine: EngineOptions,
    #[command(flatten, next_help_heading = "Models")]
    hub: HubOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let machine = Machine::discover(&args.devices)?;
    let default = if machine.is_cuda() { MODEL_FOR_CARDS } else { DEFAULT_MODEL };
    let model =
        ModelChoice { model: args.model.clone().unwrap_or(default.into()), dtype: args.dtype };
    let plan = args.plan.preferring_invariant(&machine);
    let (description, dtype) = model.describe(&machine, &plan, &args.hub)?;
    let plan = plan.for_model(&description)?;
    let benchmark = RigBenchmark {
        name: without_folders(&model.model),
        description,
        dtype,
        machine,
        workload: args.workload,
        plan: &plan,
        engine: &args.engine,
    };
    let report = benchmark.run();
    args.format.print(&report)?;
    super::check_bytes(report.first_difference())?;
    report.failure.map_or(Ok(()), |error| Err(super::with_exit_code(error)))
}

/// A local model's path would tell others about its owner.
fn without_folders(model: &str) -> String {
    let path = Path::new(model).canonicalize().ok();
    path.as_deref()
        .and_then(Path::file_name)
        .map_or(model.into(), |name| name.to_string_lossy().into())
}
