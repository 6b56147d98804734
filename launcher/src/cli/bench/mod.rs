//! `bench`, with a file for each of its commands.

mod collectives;
mod decode;
mod report;
mod scaling;
mod serve;

use anyhow::{Result, ensure};
use crynux_protocol::draft::Speculation;

use super::examples;
use super::exit::Failure;
use crate::engine::EngineError;
use crate::frontends::bench::BenchError;
use crate::planner::PlanOptions;
use crate::ranks::supervisor::HaltReason;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check and time this machine's GPUs and links in a few minutes, and print Markdown to share
    #[command(after_help = examples::BENCH_REPORT)]
    Report(report::Args),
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
        Command::Report(args) => report::main(args),
        Command::Decode(args) => decode::main(args),
        Command::Collectives(args) => collectives::main(args),
        Command::Scaling(args) => scaling::main(args),
        Command::Serve(args) => serve::main(args),
    }
}

fn without_speculation(options: &PlanOptions) -> PlanOptions {
    PlanOptions { speculate: Some(Speculation::Off), draft: None, ..options.clone() }
}

/// For a benchmark that compares splits by their plain steps.
fn plain_steps_only(options: &PlanOptions) -> Result<PlanOptions> {
    let is_asked = options.speculate.map_or(options.draft.is_some(), |it| it != Speculation::Off);
    ensure!(!is_asked, "this benchmark times plain steps; bench decode times speculation");
    Ok(without_speculation(options))
}

/// Fails with the exit code of broken links if a benchmark has found `wrong` bytes.
fn check_bytes(wrong: Option<String>) -> Result<()> {
    let halt = wrong.map(|wrong| EngineError::Halted(HaltReason::BrokenLinks(wrong)));
    halt.map_or(Ok(()), |halt| Err(Failure::from(halt).into()))
}

/// Converts the error so that an engine failure keeps its exit code.
fn with_exit_code(error: BenchError) -> anyhow::Error {
    match error {
        BenchError::Engine(error) => Failure::from(error).into(),
        other => other.into(),
    }
}
