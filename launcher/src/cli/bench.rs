use anyhow::{Result, ensure};
use crynux_protocol::plan::Numerics;
use crynux_protocol::weights::Weights;

use super::exit::Failure;
use super::options::{Format, ModelChoice, Shared};
use crate::bench::{self, BenchError, Exchanges, Workload};
use crate::devices::Machine;
use crate::engine::Model;
use crate::planner::ModeChoice;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time a model's shape on random weights, beside the device's measured floor
    #[command(after_help = super::examples::BENCH)]
    Decode(Decode),
}

#[derive(clap::Args)]
pub struct Decode {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    workload: Workload,
    /// Time the first rank's shard of N such devices, with the exchanges left out (invariant only)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=1024))]
    shard_of: Option<u16>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    shared: Shared,
}

pub fn main(Command::Decode(args): &Command) -> Result<()> {
    let (mut machine, mut options) =
        (Machine::discover(&args.shared.devices)?, args.shared.plan.clone());
    if let Some(ranks) = args.shard_of {
        ensure!(options.numerics() == Numerics::Invariant, "--shard-of needs --numerics invariant");
        ensure!(options.allows_tensor_parallel(), "--shard-of cannot time --mode device-map");
        options.mode = ModeChoice::TensorParallel;
        machine.slots = vec![machine.slots[0].clone(); ranks.into()];
    }
    let (description, dtype) = args.model.describe(&args.shared.hub)?;
    let mut model = Model::new(description, Weights::Random, dtype, &machine, &options)?;
    let left_out = args.shard_of.map(|_| Exchanges::of(&model));
    if let Some(ranks) = args.shard_of {
        let plan = model.plan();
        ensure!(
            plan.world_size() == usize::from(ranks),
            "--shard-of {ranks} is too many: {}",
            plan.reason
        );
        model = model.first_shard();
        machine.slots.truncate(1);
    }
    let engine = args.shared.start_engine(&machine);
    match bench::decode(&engine, &machine, &model, args.workload, left_out) {
        Ok(report) => args.format.print(&report),
        Err(BenchError::Engine(error)) => Err(Failure::from(error).into()),
        Err(refusal) => Err(refusal.into()),
    }
}
