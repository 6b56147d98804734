//! Measures what a fault costs on CPU ranks, what an idle group uses, and how long SIGTERM takes.

use std::io::Read;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use crynux_launch::engine::TaskEvent;
use crynux_launch::ranks::supervisor::Phase;
use crynux_launch::text::llm::Llm;
use crynux_protocol::job::Job;
use crynux_tests::{CpuGroup, Mode, Process, SMOLLM2, holds_within};

const PROMPT_TOKENS: u32 = 32;
const TOKENS_BEFORE_KILL: usize = 16;
const IDLE_TIME: Duration = Duration::from_secs(5);

/// Times recovery from a kill, an idle group and SIGTERM, on CPU ranks of one thread each.
#[derive(Parser)]
struct Options {
    /// A hub id or a folder
    #[arg(long, value_name = "M", default_value = SMOLLM2)]
    model: String,

    /// Each is killed once in each mode; the number must divide the model's heads
    #[arg(long, value_name = "N", default_value_t = 3)]
    ranks: usize,
}

fn main() {
    let options = Options::parse();
    println!(
        "{}, float32, {} CPU ranks; a prompt of {PROMPT_TOKENS} tokens, and a kill after \
         {TOKENS_BEFORE_KILL} new ones",
        options.model, options.ranks
    );
    for mode in [Mode::TensorParallel, Mode::DeviceMap] {
        println!("\n{}", mode.key());
        let timeout = Duration::from_secs(30);
        let group = CpuGroup::start(options.ranks, mode, timeout);
        let llm = group.open(&options.model);
        for rank in 0..options.ranks {
            let [restart, load, replay] =
                recover(&group, &llm, rank).map(|time| time.as_secs_f64());
            println!(
                "  kill of rank {rank} to the next new token: {:.2} s = {restart:.2} s to respawn \
                 and rejoin + {load:.2} s to load + {replay:.2} s to replay",
                restart + load + replay
            );
        }
        println!("  idle, launcher and ranks: {:.3}% of a core", 100.0 * idle_share(&group));
        drop(group);

        let mut run = launcher("run", options.ranks);
        run.args(["--model", &options.model, "--mode", &mode.key().replace('_', "-")]);
        run.args(["--numerics", "reference"]);
        run.args(["--dtype", "float32", "--prompt", "Write a long story about a lighthouse."]);
        for (name, signal) in [("SIGTERM", libc::SIGTERM), ("SIGINT", libc::SIGINT)] {
            println!("  {name} while decoding, to exit: {:.3} s", time_to_end(&mut run, signal));
        }
    }
    let mut exec = launcher("exec", options.ranks);
    exec.args(["--", "sh", "-c", "trap '' TERM; echo ready; sleep 600"]);
    let seconds = time_to_end(&mut exec, libc::SIGTERM);
    println!("\nexec of a program that ignores SIGTERM, to exit: {seconds:.3} s");
}

/// From the kill to the start of the load, on to its end, and on to the next new token.
fn recover(group: &CpuGroup, llm: &Llm, rank: usize) -> [Duration; 3] {
    let job = Job::greedy((1..=PROMPT_TOKENS).collect(), 4 * TOKENS_BEFORE_KILL);
    let mut task = group.engine.submit(&llm.model, job).unwrap();
    let mut next_token = move || loop {
        match task.next_event() {
            TaskEvent::Tokens(_) => return Instant::now(),
            TaskEvent::Ended(outcome) => panic!("the task ended early: {:?}", outcome.err()),
            _ => {}
        }
    };
    (0..TOKENS_BEFORE_KILL).for_each(|_| _ = next_token());
    let reaches = |phases: &[Phase]| {
        let (limit, interval) = (Duration::from_secs(600), Duration::from_millis(2));
        assert!(holds_within(limit, interval, || phases.contains(&group.status().phase)));
        Instant::now()
    };

    let (victim, killed) = (group.ranks()[rank], Instant::now());
    victim.signal(libc::SIGKILL);
    reaches(&[Phase::WaitingForRanks]);
    let loading = reaches(&[Phase::Loading, Phase::Serving]);
    let loaded = reaches(&[Phase::Serving]);
    // A step that was under way at the kill may have left a token waiting, which does not count.
    let token = loop {
        let (asked, token) = (Instant::now(), next_token());
        if token - asked > Duration::from_millis(1) {
            break token;
        }
    };
    [loading - killed, loaded - loading, token - loaded]
}

fn idle_share(group: &CpuGroup) -> f64 {
    // The steps that ran ahead of the last task's end.
    thread::sleep(Duration::from_secs(1));
    let processes: Vec<_> = group.ranks().into_iter().chain([Process::current()]).collect();
    let used = || processes.iter().map(|process| process.cpu_time()).sum::<Duration>();
    let before = used();
    thread::sleep(IDLE_TIME);
    (used() - before).div_duration_f64(IDLE_TIME)
}

/// Signals the launcher at its first output, and returns the seconds until it has exited.
fn time_to_end(command: &mut Command, signal: i32) -> f64 {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let sent = Instant::now();
    Process(child.id()).signal(signal);
    assert_eq!(child.wait().unwrap().code(), Some(128 + signal));
    sent.elapsed().as_secs_f64()
}

fn launcher(subcommand: &str, ranks: usize) -> Command {
    let mut command = Command::new(crynux_tests::launcher());
    command.args([subcommand, "--log", "warn", "--device", "cpu", "--threads", "1"]);
    command.args(["--ranks", &ranks.to_string()]);
    command
}
