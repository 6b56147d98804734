//! `verify`: compares our results with the stock worker's, and records a pass.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crynux_protocol::message::Device;

use super::options::{DTypeChoice, OutputFormat, SharedOptions};
use crate::crynux::delegate::DelegateSettings;
use crate::crynux::task::{MAX_TASK_BYTES, Quantization};
use crate::crynux::verify::{Comparison, RecordsOption, TestCase, TestCases};
use crate::devices::{Machine, card_uuids};
use crate::models::hub::{self, FetchScope, HubError, HubOptions};
use crate::planner::{ModeChoice, PlanOptions, TpFallback};
use crate::util::text_file;

#[derive(clap::Args)]
pub struct Args {
    /// The shell command line that starts the stock worker
    #[arg(long, env = "CRYNUX_LAUNCH_DELEGATE", value_name = "CMD")]
    delegate: String,

    /// A hub id or a folder
    #[arg(long, value_name = "M")]
    model: String,

    /// Task files to run on that model [default: built-in tasks that cover every feature]
    #[arg(value_name = "TASK")]
    tasks: Vec<PathBuf>,

    /// The built-in tasks' dtype: float32, float16, bfloat16, or auto for the checkpoint's own
    #[arg(long, value_name = "D", default_value = "auto", conflicts_with = "tasks")]
    dtype: DTypeChoice,

    /// The built-in tasks' variant of an image pipeline. fp16 also means float16
    #[arg(long, value_name = "V", conflicts_with = "tasks")]
    variant: Option<String>,

    /// Have the built-in tasks ask for this quantisation
    #[arg(long, value_name = "MODE", conflicts_with = "tasks")]
    bitsandbytes: Option<BitsandbytesMode>,

    /// How long the stock worker may take over one task
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    timeout: u64,

    #[command(flatten)]
    records: RecordsOption,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    shared: SharedOptions,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum BitsandbytesMode {
    /// 4 bits, computed in bfloat16, as the network's heartbeats ask
    Nf4,
    /// 8 bits, with the default threshold
    Int8,
}

pub fn main(args: &Args) -> Result<()> {
    let SharedOptions { devices, plan, engine, hub } = &args.shared;
    hub.check_revision(&[&args.model])?;
    ensure!(
        plan.numerics().matches_transformers(),
        "invariant numerics never give the stock worker's bytes; drop --numerics"
    );
    let plan = plan.for_tasks()?;
    let machine = Machine::discover(devices)?;
    let plan = node_plan_options(&plan, &machine);
    let node_cache = env::var_os("cw_data_dir__models__huggingface").map(PathBuf::from);
    let hub = HubOptions { cache_dir: hub.cache_dir.clone().or(node_cache), ..hub.clone() };
    let model = &cached_name(&args.model, &hub);
    let tasks = match &args.tasks[..] {
        [] => TestCases::BuiltIn {
            dtype: args.dtype.0,
            variant: args.variant.clone(),
            quantization: args.bitsandbytes.map(|mode| match mode {
                BitsandbytesMode::Nf4 => Quantization::NF4,
                BitsandbytesMode::Int8 => Quantization::INT8,
            }),
        },
        paths => {
            TestCases::Given(paths.iter().map(|path| read(path, model)).collect::<Result<_>>()?)
        }
    };

    let variables = stock_variables(&plan, &machine);
    let comparison = Comparison {
        model,
        machine: &machine,
        plan: &plan,
        engine,
        hub: &hub,
        command: &args.delegate,
        delegate: &DelegateSettings {
            cache_dir: Some(hub.cache()?),
            variables,
            ..Default::default()
        },
        timeout: Duration::from_secs(args.timeout),
        records: &args.records.path(),
    };
    let report = comparison.run(tasks)?;
    args.format.print(&report)?;
    ensure!(report.passed, report.failure());
    Ok(())
}

fn read(path: &Path, model: &str) -> Result<TestCase> {
    let name = path.display().to_string();
    let args = text_file::read_argument(path, MAX_TASK_BYTES)
        .with_context(|| format!("cannot read the task {name}"))?;
    TestCase::new(&name, &args, model).context(name)
}

/// A node's cache has the model in lower case, and a pass holds for either spelling.
fn cached_name(model: &str, hub: &HubOptions) -> String {
    let offline = HubOptions { offline: true, ..hub.clone() };
    let look_up = |model| hub::fetch(model, FetchScope::Model, &offline);
    let lower = model.to_lowercase();
    let is_missing = matches!(look_up(model), Err(HubError::NotCached { .. }));
    let is_pipeline = |model| hub::is_pipeline(model, &offline).unwrap_or(false);
    let is_there = look_up(&lower).is_ok() || is_pipeline(&lower);
    if is_missing && is_there && !is_pipeline(model) { lower.clone() } else { model.into() }
}

/// The plan that `node` makes from the node's variables. In a shell that has none, it follows the
/// node's own rule, unless `--mode` says otherwise.
fn node_plan_options(options: &PlanOptions, machine: &Machine) -> PlanOptions {
    let is_tensor_parallel = match (env::var_os("GPT_EXECUTOR"), options.mode) {
        (Some(executor), _) => executor == "tensor_parallel",
        (None, ModeChoice::Auto) => machine.is_cuda() && machine.slots.len() > 1,
        (None, mode) => mode == ModeChoice::TensorParallel,
    };
    let tp_fallback = match env::var_os("GPT_TP_FALLBACK") {
        Some(fallback) if fallback == "reduce_gpus" => TpFallback::ReduceGpus,
        Some(_) => TpFallback::DeviceMap,
        None => options.tp_fallback,
    };
    let mode = if is_tensor_parallel { ModeChoice::Auto } else { ModeChoice::DeviceMap };
    PlanOptions { mode, tp_fallback, ..options.clone() }
}

fn stock_variables(plan: &PlanOptions, machine: &Machine) -> Vec<(String, Option<OsString>)> {
    let uuids = card_uuids(&machine.slots);
    let fallback = match plan.tp_fallback {
        TpFallback::DeviceMap => "device_map",
        TpFallback::ReduceGpus => "reduce_gpus",
    };
    let if_parallel = |value: &str| plan.allows_tensor_parallel().then(|| value.to_owned());
    let mut variables = vec![
        ("CUDA_VISIBLE_DEVICES", Some(uuids.join(","))),
        ("GPT_EXECUTOR", if_parallel("tensor_parallel")),
        ("GPT_TP_FALLBACK", if_parallel(fallback)),
        // No address, so that it stays the version that we record, and leaves updates to the
        // node's.
        ("CRYNUX_WORKER_PATCH_URL", Some(String::new())),
    ];
    if let Device::Cpu { threads } = machine.slots[0].device {
        let names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS"];
        variables.extend(names.map(|name| (name, Some(threads.to_string()))));
    }
    variables.into_iter().map(|(name, value)| (name.into(), value.map(OsString::from))).collect()
}
