use anyhow::Result;
use crynux_protocol::weights::Weights;

use super::exit::Failure;
use super::options::{Format, ModelChoice, Shared};
use crate::bench::{self, Workload};
use crate::devices::Machine;
use crate::engine::Model;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time a model's shape on random weights, beside the device's measured floor
    Decode(Decode),
}

#[derive(clap::Args)]
pub struct Decode {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    shared: Shared,
}

pub fn main(Command::Decode(args): &Command) -> Result<()> {
    let machine = Machine::discover(&args.shared.devices)?;
    let (description, dtype) = args.model.describe(&args.shared.hub)?;
    let model = Model::new(description, Weights::Random, dtype, &machine, &args.shared.plan)?;
    let engine = args.shared.start_engine(&machine);
    let report = bench::decode(&engine, &machine, &model, args.workload).map_err(Failure::from)?;
    args.format.print(&report)
}
