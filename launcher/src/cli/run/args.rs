//! The options of `run`, and its entry point.

use std::path::PathBuf;

use anyhow::Result;

use super::{logits, outputs, prompt, report, tasks};
use crate::cli::answer_options::AnswerOptions;
use crate::cli::options::{ModelChoice, SharedOptions};
use crate::cli::stdin;
use crate::devices::{Machine, Replicas};
use crate::engine::{Model, TraceOption};
use crate::ranks::cluster::ClusterOptions;
use crate::util::units::count;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// Stream the answer to this text (- is stdin)
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    pub prompt: Option<String>,

    /// Show a vision model this PNG, JPEG, WebP or GIF before the prompt (- is stdin); repeat it
    /// for several
    #[arg(long, value_name = "FILE", conflicts_with = "task")]
    pub image: Vec<PathBuf>,

    #[command(flatten)]
    pub model: ModelChoice,

    /// Run a Crynux LLM or image task (- is stdin); repeat it to run several at once
    #[arg(
        long,
        value_name = "FILE",
        group = "input",
        conflicts_with_all = ["model", "dtype"],
        conflicts_with_all = AnswerOptions::ids()
    )]
    pub task: Vec<PathBuf>,

    /// Write 0.json or 0.png… in DIR, or in DIR/0, DIR/1… for several tasks [default: stdout for
    /// text, and the current folder for images]
    #[arg(long, value_name = "DIR", conflicts_with = "prompt")]
    pub output_dir: Option<PathBuf>,

    /// Write the plan, the ranks and the speed as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Add a SHA-256 of every step's logits to the report; this slows decoding
    #[arg(long, requires = "report")]
    pub digest: bool,

    /// Write every step's raw logits for one task, as float32 [steps, rows, vocabulary]; up to 2
    /// GiB
    #[arg(long, value_name = "FILE")]
    pub logits: Option<PathBuf>,

    /// For tests: write the logits of each of the drafter's tokens, as float32 [drafts, vocabulary].
    /// The report then has their `draft_rounds`
    #[arg(long, value_name = "FILE", hide = true, conflicts_with = "task")]
    pub draft_logits: Option<PathBuf>,

    /// Write one image task's final latents, as float32 [images, channels, height, width]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "logits"])]
    pub latents: Option<PathBuf>,

    #[command(flatten)]
    pub trace: TraceOption,

    #[command(flatten, next_help_heading = "Answers")]
    pub answer: AnswerOptions,

    #[command(flatten)]
    pub shared: SharedOptions,

    #[command(flatten, next_help_heading = "Devices")]
    pub replicas: Replicas,

    #[command(flatten, next_help_heading = "Several machines")]
    pub cluster: ClusterOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let models = args.prompt.iter().map(|_| args.model.model.clone()).collect();
    let Some(coordinator) = args.shared.lead_or_follow(&args.cluster, models)? else {
        return Ok(());
    };
    let prompt = args.prompt.iter().map(|text| ("--prompt", text.as_ref()));
    let images = args.image.iter().map(|path| ("--image", path.as_os_str()));
    let tasks = args.task.iter().map(|path| ("--task", path.as_os_str()));
    stdin::check_one_reader(prompt.chain(images).chain(tasks))?;
    for (option, path) in [("--logits", &args.logits), ("--latents", &args.latents)] {
        let tasks = args.task.len();
        anyhow::ensure!(
            path.is_none() || tasks <= 1,
            "{option} takes one task, and {tasks} were given"
        );
    }
    outputs::prepare(args)?;
    let finished = match &args.prompt {
        Some(text) => vec![prompt::run(args, &coordinator, &stdin::prompt(text)?)?],
        None => tasks::run(args, &coordinator)?,
    };
    if let Some(path) = &args.logits {
        logits::write(path, &finished[0])?;
    }
    if let Some(path) = &args.draft_logits {
        logits::write_drafts(path, &finished[0])?;
    }
    if let Some(path) = &args.latents {
        logits::write_latents(path, &finished[0])?;
    }
    args.report.as_ref().map_or(Ok(()), |path| report::write(path, &finished))
}

/// Logs where a model is about to run.
pub fn log_plan<D>(model: &Model<D>, machine: &Machine) {
    let plan = model.plan();
    let ranks = count(plan.world_size(), if machine.is_cuda() { "GPU rank" } else { "CPU rank" });
    tracing::info!(
        "{ranks} ({}), {}, {} numerics, {}: {}",
        machine.slots[0].name,
        plan.dtype,
        plan.numerics,
        plan.mode,
        plan.reason
    );
    model.log_drafter();
}
