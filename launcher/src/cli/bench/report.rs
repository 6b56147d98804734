//! `bench report`: measures this machine in a few minutes, and prints Markdown to share.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::cli::options::{DEFAULT_MODEL, DTypeChoice, ModelChoice, OutputFormat};
use crate::devices::{DeviceOptions, Machine};
use crate::engine::EngineOptions;
use crate::frontends::bench::{RigBenchmark, Workload};
use crate::models::hub::HubOptions;
use crate::planner::{ModeChoice, PlanOptions};

/// The default is the first model that a card has the free GiB for, so that one rank can be the
/// baseline.
const MODELS_FOR_CARDS: [(u64, &str); 2] = [(18, "Qwen/Qwen3-8B"), (10, "Qwen/Qwen3-4B")];
const MODEL_FOR_SMALL_CARDS: &str = "Qwen/Qwen3-1.7B";

#[derive(clap::Args)]
#[command(mut_arg("mode", |it| it.hide(true)), mut_arg("tp_fallback", |it| it.hide(true)))]
pub struct Args {
    /// The model whose shape is run; only its configuration is fetched [default: the largest of
    /// Qwen3-8B, 4B and 1.7B that fits one GPU, or SmolLM2-135M on the CPU]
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
    ensure!(args.plan.mode == ModeChoice::Auto, "the report measures every mode; leave out --mode");
    let machine = Machine::discover(&args.devices)?;
    let name = args.model.as_deref().unwrap_or(default_model(&machine));
    let model = ModelChoice { model: name.into(), dtype: args.dtype };
    let plan = super::plain_steps_only(&args.plan)?.preferring_invariant(&machine);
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

fn default_model(machine: &Machine) -> &'static str {
    if !machine.is_cuda() {
        return DEFAULT_MODEL;
    }
    let fits = |(gib, _): &(u64, _)| machine.slots[0].free_bytes >= gib << 30;
    MODELS_FOR_CARDS.into_iter().find(fits).map_or(MODEL_FOR_SMALL_CARDS, |(_, name)| name)
}

/// A local model's path would tell others about its owner.
fn without_folders(model: &str) -> String {
    let path = Path::new(model).canonicalize().ok();
    path.as_deref()
        .and_then(Path::file_name)
        .map_or(model.into(), |name| name.to_string_lossy().into())
}
