//! `bench decode`: times prefill and decode on random weights.

use anyhow::{Result, ensure};
use crynux_protocol::draft::Speculation;

use crate::cli::options::{ModelChoice, OutputFormat, SharedOptions};
use crate::devices::{MAX_RANKS, Replicas};
use crate::engine::Model;
use crate::frontends::bench::{self, ShardExchanges, Speculating, Workload};
use crate::planner::{ModeChoice, PlanOptions};
use crate::ranks::cluster::ClusterOptions;
use crate::ranks::supervisor::ExchangeChoice;
use crate::util::units::parse_fraction;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    workload: Workload,
    /// Time the first rank's shard of N such devices, with peers that answer at once (invariant only)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=MAX_RANKS as i64))]
    shard_of: Option<u16>,
    /// Speculate with a plain run's own tokens as drafts, each right with this probability
    /// (invariant only)
    #[arg(long, value_name = "FRACTION", value_parser = parse_fraction)]
    scripted_drafts: Option<f64>,
    /// Run the first task once more, and give the SHA-256 of its logits
    #[arg(long, conflicts_with = "shard_of")]
    digest: bool,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    shared: SharedOptions,
    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let Some(coordinator) = args.shared.lead_or_follow(&args.cluster, Vec::new())? else {
        return Ok(());
    };
    let mut devices = coordinator.discover_devices(Replicas::ONE)?;
    let (speculates, plain) = (args.speculates()?, super::without_speculation(&args.shared.plan));
    let has_drafter = speculates && args.scripted_drafts.is_none();
    let described = if has_drafter { &args.shared.plan } else { &plain };
    let (description, drafter, dtype) =
        args.model.describe_with_drafter(&devices.machine, described, &args.shared.hub)?;
    let mut options = args.shared.plan.for_model(&description)?;
    let is_invariant = options.numerics().is_split_invariant();
    ensure!(is_invariant || !speculates, "speculation needs --numerics invariant");
    if args.shard_of.is_none() {
        devices = devices.with_measured_links(&options, &args.shared.engine);
    }
    let machine = &mut devices.machine;
    if let Some(ranks) = args.shard_of {
        let is_nccl = args.shared.engine.exchange == ExchangeChoice::Nccl;
        ensure!(!is_nccl, "--shard-of cannot time --exchange nccl, which needs real peers");
        ensure!(is_invariant, "--shard-of needs --numerics invariant");
        ensure!(options.allows_tensor_parallel(), "--shard-of cannot time --mode device-map");
        ensure!(drafter.is_none(), "--shard-of cannot time a drafter; use --scripted-drafts");
        options.mode = ModeChoice::TensorParallel;
        machine.slots = vec![machine.slots[0].clone(); ranks.into()];
    }
    let plan = |drafter, options: &PlanOptions| {
        Model::random(description.clone(), drafter, dtype, machine, options)
    };
    let mut model = plan(None, &super::without_speculation(&options))?;
    let mut speculating = speculates.then(|| plan(drafter, &options)).transpose()?;
    if let Some(plan) = speculating.as_ref().map(|model| model.plan()) {
        ensure!(plan.speculation != Speculation::Off, "cannot speculate: {}", plan.reason);
    }
    let shard = args.shard_of.map(|_| ShardExchanges::of(&model));
    if let Some(ranks) = args.shard_of {
        let plan = model.plan();
        ensure!(
            plan.world_size() == usize::from(ranks),
            "--shard-of {ranks} is too many: {}",
            plan.reason
        );
        model = model.first_shard();
        speculating = speculating.map(|model| model.first_shard());
        machine.slots.truncate(1);
    }
    let scripted_drafts = args.scripted_drafts;
    let speculating = speculating.map(|model| Speculating { model, scripted_drafts });
    let engine = args.shared.start_engine(&devices);
    let (machine, speculating) = (&devices.machine, speculating.as_ref());
    let report = bench::decode(&engine, machine, &model, args.workload, shard, speculating);
    let mut report = report.map_err(super::with_exit_code)?;
    if args.digest {
        let digest = args.workload.digest(&engine, &model, args.workload.new_tokens as usize);
        report.logits_sha256 = Some(digest.map_err(super::with_exit_code)?);
    }
    args.format.print(&report)
}

impl Args {
    fn speculates(&self) -> Result<bool> {
        let PlanOptions { speculate, draft, .. } = &self.shared.plan;
        let (is_scripted, has_draft) = (self.scripted_drafts.is_some(), draft.is_some());
        ensure!(!(is_scripted && has_draft), "--scripted-drafts cannot go with --draft");
        let speculates = speculate.map_or(is_scripted || has_draft, |it| it != Speculation::Off);
        ensure!(speculates || !is_scripted, "--scripted-drafts cannot go with --speculate off");
        Ok(speculates)
    }
}
