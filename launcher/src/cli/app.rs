use std::env;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use super::{bench, download, exec, exit, gpus, logging, node, plan, run, serve, setup, verify};

/// Turns a machine's identical GPUs into one inference engine.
#[derive(Parser)]
#[command(name = "crynux-launch", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// How much to say on stderr [default: info]
    #[arg(long, global = true, env = "CRYNUX_LAUNCH_LOG", value_enum, ignore_case = true)]
    log: Option<logging::Level>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or run Crynux tasks
    Run(run::Args),
    /// Serve an OpenAI-compatible API and a status page
    Serve(serve::Args),
    /// Be the worker of a Crynux node
    Node(node::Args),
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
    forget_empty_variables();
    // Early, since the first process of a container ignores signals that it does not handle.
    let handled = crate::host::handle_signals(|| {
        crate::output::wait_for_writes();
        crate::node::before_exit();
    });
    let cli = Cli::parse();
    if !matches!(cli.command, Command::Node(_)) {
        logging::start(cli.log, None);
    }
    exit::conclude(handled.map_err(Into::into).and_then(|()| match cli.command {
        Command::Run(args) => run::main(&args),
        Command::Serve(args) => serve::main(args),
        Command::Node(args) => node::main(args, cli.log),
        Command::Gpus(args) => gpus::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Exec(args) => exec::main(&args),
        Command::Verify(args) => verify::main(&args),
        Command::Bench(command) => bench::main(&command),
        Command::Download(args) => download::main(&args),
        Command::Setup(args) => setup::main(&args),
    }))
}

/// Compose files set a variable to nothing where they mean to leave it unset.
fn forget_empty_variables() {
    for (name, value) in env::vars_os() {
        if value.is_empty() && name.as_encoded_bytes().starts_with(b"CRYNUX_LAUNCH_") {
            // SAFETY: no other thread has been started yet.
            unsafe { env::remove_var(name) };
        }
    }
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
