use std::process::ExitCode;

use clap::{Parser, Subcommand};

use super::{bench, download, exec, exit, gpus, logging, plan, run, setup, verify};

/// Turns a machine's identical GPUs into one inference engine.
#[derive(Parser)]
#[command(name = "crynux-launch", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// How much to say on stderr
    #[arg(long, global = true, env = "CRYNUX_LAUNCH_LOG", value_enum, default_value_t)]
    log: logging::Level,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or run Crynux tasks
    Run(run::Args),
    /// Show which GPUs are selected, and why
    Gpus(gpus::Args),
    /// Show how a model would be split, from its config.json alone
    Plan(plan::Args),
    /// Run any program once per selected device, as torchrun does
    Exec(exec::Args),
    /// Compare results with the stock Crynux worker's, and record a pass for node
    Verify(verify::Args),
    /// Measure this machine
    #[command(subcommand)]
    Bench(bench::Command),
    /// Fetch a model into the cache
    Download(download::Args),
    /// Choose the libtorch to build against, and show the one in use
    Setup(setup::Args),
}

pub fn main() -> ExitCode {
    // First of all, since the first process of a container ignores signals that it does not handle.
    let handled = crate::host::handle_signals(crate::output::wait_for_writes);
    let cli = Cli::parse();
    logging::start(cli.log);
    exit::conclude(handled.map_err(Into::into).and_then(|()| match cli.command {
        Command::Run(args) => run::main(&args),
        Command::Gpus(args) => gpus::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Exec(args) => exec::main(&args),
        Command::Verify(args) => verify::main(&args),
        Command::Bench(command) => bench::main(&command),
        Command::Download(args) => download::main(&args),
        Command::Setup(args) => setup::main(&args),
    }))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_options_clash() {
        Cli::command().debug_assert();
    }
}
