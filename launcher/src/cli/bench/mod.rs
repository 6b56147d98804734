//! `bench`, with a file for each of its commands.

mod collectives;
mod decode;
mod scaling;

use anyhow::Result;

use super::examples;
use super::exit::Failure;
use crate::frontends::bench::BenchError;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time a model's shape on random weights, beside the device's measured floor
    #[command(after_help = examples::BENCH_DECODE)]
    Decode(decode::Args),
    /// Check and time every collective between the ranks, over a range of sizes
    #[command(after_help = examples::BENCH_COLLECTIVES)]
    Collectives(collectives::Args),
    /// Show what each further rank brings in each mode, and where the time goes
    #[command(after_help = examples::BENCH_SCALING)]
    Scaling(scaling::Args),
}

pub fn main(command: &Command) -> Result<()> {
    match command {
        Command::Decode(args) => decode::main(args),
        Command::Collectives(args) => collectives::main(args),
        Command::Scaling(args) => scaling::main(args),
    }
}

/// Keeps the engine's exit code.
fn explain(error: BenchError) -> anyhow::Error {
    match error {
        BenchError::Engine(error) => Failure::from(error).into(),
        refusal => refusal.into(),
    }
}
