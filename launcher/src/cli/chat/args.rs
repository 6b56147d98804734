//! The options of `chat`, and its entry point.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};

use super::session::Session;
use super::{interactive, piped, screen};
use crate::cli::answer_options::AnswerOptions;
use crate::cli::compat::ReplicaOptions;
use crate::cli::options::{ModelChoice, SharedOptions};
use crate::cli::run::log_plan;
use crate::devices::Replicas;
use crate::ranks::cluster::ClusterOptions;
use crate::text::llm::Llm;

#[derive(clap::Args)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    model_argument: Option<String>,

    #[command(flatten)]
    model: ModelChoice,

    #[command(flatten, next_help_heading = "Answers")]
    answer: AnswerOptions,

    #[command(flatten)]
    shared: SharedOptions,

    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,

    #[command(flatten, next_help_heading = "As in vLLM and llama.cpp")]
    compat: ReplicaOptions,
}

pub fn main(mut args: Args) -> Result<()> {
    let mut replicas = Replicas::ONE;
    args.compat.apply(&mut args.shared, None, &mut replicas, &args.cluster)?;
    let (name, shared) = (args.model_argument.as_ref().unwrap_or(&args.model.model), &args.shared);
    let Some(coordinator) = shared.lead_or_follow(&args.cluster, vec![name.clone()])? else {
        return Ok(());
    };
    let devices = coordinator.discover_devices(replicas)?;
    let plan = shared.plan.preferring_invariant(&devices.machine);
    let devices = devices.with_measured_links(&plan, &shared.engine);
    let llm = Llm::open(name, args.model.dtype.0, &devices.machine, &plan, &shared.hub)?;
    let engine = shared.start_engine(&devices);
    engine.preload(&llm.model);
    ensure!(
        llm.chat_encoder()?.templates().is_some(),
        "{name} has no chat template; `run --prompt` lets it continue a text"
    );
    log_plan(&llm.model, &devices.machine);

    screen::take_over_log();
    let session = Session::new(&llm, &engine, &args.answer)?;
    match io::stdin().is_terminal() {
        true => interactive::run(session),
        false => piped::run(session),
    }
}
