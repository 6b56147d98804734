//! Options and output that several commands share.

use std::fmt::Display;
use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use crynux_protocol::description::{DType, Description};
use serde::Serialize;

use super::coordinator::Coordinator;
use crate::devices::{DeviceOptions, Machine};
use crate::engine::{Engine, EngineDevices, EngineOptions};
use crate::models::hub::{FetchScope, HubOptions};
use crate::planner::{self, PlanOptions};
use crate::ranks::cluster::{ClusterOptions, RankSetup};
use crate::text::llm::{self, Outline};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Where `serve` listens, and `bench serve` looks for it.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8000";

/// Everything that decides where and how a model runs.
#[derive(clap::Args)]
pub struct SharedOptions {
    #[command(flatten, next_help_heading = "Devices")]
    pub devices: DeviceOptions,
    #[command(flatten, next_help_heading = "Plan")]
    pub plan: PlanOptions,
    #[command(flatten, next_help_heading = "Supervision")]
    pub engine: EngineOptions,
    #[command(flatten, next_help_heading = "Models")]
    pub hub: HubOptions,
}

impl SharedOptions {
    /// See [`Coordinator::lead_or_follow`]. `models` are this machine's names for the models.
    pub fn lead_or_follow(
        &self,
        cluster: &ClusterOptions,
        mut models: Vec<String>,
    ) -> Result<Option<Coordinator>> {
        let revision_check = self.hub.check_revision(&models);
        models.extend(self.plan.draft.clone());
        let setup =
            RankSetup { program: self.engine.rank_program.path(), hub: self.hub.clone(), models };
        let coordinator = Coordinator::lead_or_follow(cluster, &self.devices, setup)?;
        // A follower loads the leader's commit, which it may keep in a folder.
        if coordinator.is_some() {
            revision_check?;
        }
        Ok(coordinator)
    }

    pub fn start_engine(&self, devices: &EngineDevices) -> Engine {
        Engine::start(devices.clone(), &self.engine)
    }
}

#[derive(clap::Args)]
pub struct ModelChoice {
    /// A hub id, a folder, a GGUF file, or a hub id with a GGUF tag such as :Q4_K_M
    #[arg(long, value_name = "M", default_value = DEFAULT_MODEL)]
    pub model: String,

    /// float32, float16, bfloat16, or auto for the checkpoint's own
    #[arg(long, value_name = "D", default_value = "auto")]
    pub dtype: DTypeChoice,
}

impl ModelChoice {
    /// Reads the model's configuration, and fetches no weights.
    pub fn describe(
        &self,
        machine: &Machine,
        plan: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<(Description, DType)> {
        ensure!(plan.draft.is_none(), "--draft is for run, chat, serve, plan and bench decode");
        self.apply_precision(self.outline(hub)?, machine, plan)
    }

    /// The same, with the drafter that these options give the model.
    pub fn describe_with_drafter(
        &self,
        machine: &Machine,
        plan: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<(Description, Option<Description>, DType)> {
        let mut outline = self.outline(hub)?;
        let drafter = llm::describe_drafter(&mut outline, plan, hub)?;
        let (description, dtype) = self.apply_precision(outline, machine, plan)?;
        Ok((description, drafter, dtype))
    }

    fn outline(&self, hub: &HubOptions) -> Result<Outline> {
        hub.check_revision(&[&self.model])?;
        Ok(Outline::read(&self.model, FetchScope::Config, hub)?)
    }

    fn apply_precision(
        &self,
        Outline { folder, config, .. }: Outline,
        machine: &Machine,
        plan: &PlanOptions,
    ) -> Result<(Description, DType)> {
        let auto_dtype = config.auto_dtype(&folder);
        Ok(planner::apply_precision(config.description, self.dtype.0, auto_dtype, machine, plan)?)
    }
}

/// `None` is `auto`.
#[derive(Clone, Copy)]
pub struct DTypeChoice(pub Option<DType>);

impl FromStr for DTypeChoice {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // vLLM's and PyTorch's other names.
        let name = match name {
            "half" => "float16",
            "float" => "float32",
            name => name,
        };
        let dtype = (name != "auto").then(|| name.parse()).transpose();
        dtype.map(Self).or(Err("it must be float32, float16, bfloat16 or auto"))
    }
}

#[derive(clap::Args)]
pub struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    pub fn print(&self, report: &(impl Serialize + Display)) -> Result<()> {
        let text =
            if self.json { serde_json::to_string_pretty(report)? } else { report.to_string() };
        print(&(text + "\n"))
    }
}

/// Unlike `print!`, it flushes, and a closed pipe is no panic.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot write to stdout")
}
