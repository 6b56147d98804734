//! `bench`, with a file for each of its commands.

mod collectives;
mod decode;
mod scaling;
mod serve;

use anyhow::Result;

use super::examples;
use super::exit::Failure;
use crate::frontends::bench::BenchError;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time a model's shape on random weights, against the device's memory-bandwidth limit
    #[command(after_help = examples::BENCH_DECODE)]
    Decode(decode::Args),
    /// Check and time every collective between the ranks, over a range of sizes
    #[command(after_help = examples::BENCH_COLLECTIVES)]
    Collectives(collectives::Args),
    /// Show how throughput scales with the ranks in each mode, and where the time goes
    #[command(after_help = examples::BENCH_SCALING)]
    Scaling(scaling::Args),
    /// Measure a running server's throughput and latency, with many clients and long chats
    #[command(after_help = examples::BENCH_SERVE)]
    Serve(serve::Args),
}

pub fn main(command: &Command) -> Result<()> {
    match command {
        Command::Decode(args) => decode::main(args),
        Command::Collectives(args) => collectives::main(args),
        Command::Scaling(args) => scaling::main(args),
        Command::Serve(args) => serve::main(args),
    }
}

/// Converts the error so that an engine failure keeps its exit code.
fn with_exit_code(error: BenchError) -> anyhow::Error {
    match error {
        BenchError::Engine(error) => Failure::from(error).into(),
        other => other.into(),
    }
}
