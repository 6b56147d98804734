//! Parses the command line, installs the signal handlers and runs the command.

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, CommandFactory, Parser, Subcommand};

use super::{
    bench, chat, compat, completions, doctor, download, examples, exec, exit, gpus, image, logging,
    node, plan, run, serve, setup, verify,
};

/// Turns a machine's identical GPUs into one inference engine.
#[derive(Parser)]
#[command(name = "crynux-launch", version = crate::ranks::install::version(), max_term_width = 100)]
#[command(after_help = examples::FIRST_STEPS)]
pub(super) struct Cli {
    #[command(subcommand)]
    command: Command,

    /// The log level on stderr [default: info]
    #[arg(long, global = true, env = "CRYNUX_LAUNCH_LOG", value_enum, ignore_case = true)]
    log: Option<logging::Level>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or run Crynux tasks
    #[command(after_help = examples::RUN)]
    Run(run::Args),
    /// Hold a conversation in the terminal
    #[command(after_help = examples::CHAT)]
    Chat(chat::Args),
    /// Generate images from a prompt with Stable Diffusion
    #[command(after_help = examples::IMAGE)]
    Image(image::Args),
    /// Serve OpenAI's and Anthropic's APIs, and a status page
    #[command(args_override_self = true)]
    Serve(serve::Args),
    /// Run as the worker of a Crynux node
    #[command(after_help = examples::NODE, mut_arg("revision", refused_by_node))]
    Node(node::Args),
    /// Show which GPUs are selected, and why
    #[command(after_help = examples::GPUS)]
    Gpus(gpus::Args),
    /// Check the driver, libraries, cards and links, and say how to fix what is wrong
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Args),
    /// Show how a model would be split, from its configuration alone
    #[command(after_help = examples::PLAN)]
    Plan(plan::Args),
    /// Run any program once per selected device, as torchrun does
    #[command(after_help = examples::EXEC, mut_arg("nnodes", with_torchrun_ranges))]
    #[command(args_override_self = true)]
    Exec(exec::Args),
    /// Compare results with the stock Crynux worker's, and record a pass for node
    #[command(after_help = examples::VERIFY)]
    Verify(verify::Args),
    /// Benchmark this machine, or a running server
    #[command(subcommand, after_help = examples::BENCH)]
    Bench(bench::Command),
    /// Fetch a model into the cache
    #[command(after_help = examples::DOWNLOAD)]
    Download(download::Args),
    /// Install libtorch and the rank program, and show the libtorch in use
    #[command(after_help = examples::SETUP)]
    Setup(setup::Args),
    /// Print a script that completes commands and options
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Args),
}

/// `node` gets `--revision` with the shared options.
fn refused_by_node(revision: Arg) -> Arg {
    let refuse = |_: &str| Err::<String, _>("the node chooses each model's revision");
    revision.hide(true).value_parser(refuse)
}

fn with_torchrun_ranges(nnodes: Arg) -> Arg {
    nnodes.value_parser(compat::parse_nnodes)
}

fn parse(
    words: impl IntoIterator<Item = impl Into<OsString>>,
) -> Result<(Cli, compat::Rewritten), clap::Error> {
    let rewritten = compat::rewrite(&Cli::command(), words.into_iter().map(Into::into));
    let rewritten = rewritten.map_err(|errors| {
        clap::Error::raw(ErrorKind::UnknownArgument, errors.replace('\n', "\nerror: ") + "\n")
    })?;
    Ok((Cli::try_parse_from(&rewritten.words).map_err(without_misleading_tips)?, rewritten))
}

/// For an unknown option, clap may advise passing it as the model or the program, or an option
/// that looks like it and would open the server to everyone.
fn without_misleading_tips(mut error: clap::Error) -> clap::Error {
    for (tip, text) in [
        (ContextKind::Suggested, "as a value"),
        (ContextKind::SuggestedArg, "--no-api-key"),
        (ContextKind::Usage, "--no-api-key"),
    ] {
        let misleads = error.get(tip).is_some_and(|it| it.to_string().contains(text));
        if misleads && error.kind() == ErrorKind::UnknownArgument {
            error.remove(tip);
        }
    }
    error
}

pub fn main() -> ExitCode {
    unset_empty_variables();
    crate::util::os::return_freed_memory();
    // This comes early, since a container's PID 1 ignores signals that it does not handle.
    let handled = crate::util::process::handle_signals(crate::util::process::SignalHooks {
        pass_on: crate::ranks::cluster::forward_signal,
        before_exit: || {
            chat::restore_terminal();
            crate::util::atomic_file::wait_for_writes();
            crate::crynux::node::before_exit();
            crate::ranks::cluster::shut_down_followers(None);
        },
    });
    let (cli, rewritten) = parse(env::args_os()).unwrap_or_else(|error| error.exit());
    if !matches!(cli.command, Command::Node(_)) {
        logging::start(cli.log, None);
    }
    rewritten.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    exit::exit_code(handled.map_err(Into::into).and_then(|()| match cli.command {
        Command::Run(args) => run::main(&args),
        Command::Chat(args) => chat::main(args),
        Command::Image(args) => image::main(&args),
        Command::Serve(args) => serve::main(args),
        Command::Node(args) => node::main(args, cli.log),
        Command::Gpus(args) => gpus::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Exec(args) => exec::main(&args, rewritten.has_separator),
        Command::Verify(args) => verify::main(&args),
        Command::Bench(command) => bench::main(&command),
        Command::Download(args) => download::main(&args),
        Command::Setup(args) => setup::main(&args),
        Command::Completions(args) => completions::main(&args, Cli::command()),
    }))
}

/// Compose files set a variable to nothing where they mean to leave it unset.
fn unset_empty_variables() {
    for (name, value) in env::vars_os() {
        if value.is_empty() && name.as_encoded_bytes().starts_with(b"CRYNUX_LAUNCH_") {
            // SAFETY: no other thread has been started yet.
            unsafe { env::remove_var(name) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn an_unknown_option_gets_only_a_tip_that_helps() {
        let error = |option| parse(["x", "serve", option]).err().unwrap().to_string();
        for option in ["--no-api", "--no-warmup", "--zzz", "-z"] {
            let error = error(option);
            assert!(error.contains(&format!("unexpected argument '{option}'")), "{error}");
            assert!(!error.contains("--no-api-key") && !error.contains("'-- "), "{error}");
        }
        assert!(error("--listn").contains("'--listen'"));
    }

    /// Splits the line as a shell would, up to any redirection.
    fn shell_words(line: &str) -> Vec<&str> {
        let pieces = line.split(" > ").next().unwrap().split('"').enumerate();
        pieces
            .flat_map(|(i, it)| if i % 2 == 1 { vec![it] } else { it.split_whitespace().collect() })
            .collect()
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().or(command.get_after_long_help());
            let help = help.map(ToString::to_string).unwrap_or_default();
            let lines = help.lines().map(str::trim).filter(|it| it.starts_with("crynux-launch "));
            let errors: Vec<_> = lines.map(|it| parse(shell_words(it)).err()).collect();
            assert!(!errors.is_empty(), "{} has no example", command.get_name());
            for error in errors.into_iter().flatten() {
                assert_eq!(error.kind(), ErrorKind::DisplayHelp, "{error}");
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
