//! However the launcher ends, it leaves nothing behind; and it can be a container's first process.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use crynux_tests::{Launch, Process, Running, SMOLLM2, fetch, launcher};
use libc::{SIGINT, SIGKILL, SIGTERM};

const NEW_NAMESPACE: [&str; 5] = ["--user", "--map-root-user", "--pid", "--fork", "--mount-proc"];

#[derive(Clone, Copy, Debug)]
enum Moment {
    Spawn,
    Load,
    Decode,
}

/// Starts a long answer with `launch`, and returns once its ranks are frozen at `moment`.
fn frozen_at(moment: Moment, launch: impl Fn() -> Launch) -> (Running, Vec<Process>) {
    fetch(SMOLLM2);
    let is_loading = |rank: &Process| rank.files().iter().any(|file| is_weights(file));
    for _ in 0..5 {
        let launch =
            launch().on_cpu(2).option("--prompt", "Write a long story about a lighthouse.");
        let mut run = launch.option("--dtype", "float32").start();
        run.wait_until(|run| match moment {
            Moment::Spawn => ranks(run).len() == 2,
            Moment::Load => ranks(run).iter().any(is_loading) || !run.stdout().is_empty(),
            Moment::Decode => run.stdout().contains(' '),
        });
        let ranks = ranks(&run);
        ranks.iter().for_each(|rank| rank.freeze());
        if matches!(moment, Moment::Decode) || run.stdout().is_empty() {
            return (run, ranks);
        }
    }
    panic!("no launch was caught at {moment:?}");
}

fn ranks(run: &Running) -> Vec<Process> {
    let is_rank = |process: &Process| process.status("Name").as_deref() == Some("crynux-rank");
    run.descendants().into_iter().filter(is_rank).collect()
}

/// In the hub's cache, the weights are the one large blob.
fn is_weights(file: &Path) -> bool {
    file.to_string_lossy().contains("SmolLM2")
        && file.metadata().is_ok_and(|it| it.len() > 100 << 20)
}

fn as_init(subcommand: &str) -> Launch {
    Launch::of("unshare").args(NEW_NAMESPACE).arg(launcher()).arg(subcommand)
}

fn init_of(run: &Running) -> Process {
    let is_init =
        |process: &Process| process.status("NSpid").is_some_and(|ids| ids.ends_with("\t1"));
    run.descendants().into_iter().find(is_init).expect("the namespace has a first process")
}

#[test]
fn a_killed_launcher_leaves_no_rank_and_no_file() {
    for moment in [Moment::Spawn, Moment::Load, Moment::Decode] {
        let temp = tempfile::tempdir().unwrap();
        let (run, ranks) = frozen_at(moment, || Launch::new("run").env("TMPDIR", temp.path()));
        let in_use: Vec<_> = ranks.iter().flat_map(|rank| rank.files()).collect();
        run.process().signal(SIGKILL);
        run.finish();
        let shared: Vec<_> = in_use.iter().filter(|file| file.starts_with("/dev/shm")).collect();
        assert!(!shared.iter().any(|file| file.exists()), "at {moment:?}: {shared:?}");
        let left: Vec<_> = fs::read_dir(temp.path()).unwrap().collect();
        assert!(left.is_empty(), "at {moment:?}: {left:?}");
    }
}

#[test]
fn a_killed_launcher_takes_even_a_program_that_knows_nothing_of_it() {
    let mut run =
        Launch::exec_on_cpu(2).args(["--", "sh", "-c", "echo up; exec sleep 900"]).start();
    run.wait_until(|run| run.stdout().matches("up").count() == 2);
    run.process().signal(SIGKILL);
    assert_eq!(run.finish().status.signal(), Some(SIGKILL));
}

#[test]
fn ctrl_c_ends_an_answer_without_a_restart_or_an_error() {
    let (run, _) = frozen_at(Moment::Decode, || Launch::new("run").option("--log", "warn"));
    run.process().signal(SIGINT);
    let run = run.finish();
    assert_eq!((run.status.code(), run.stderr.as_str()), (Some(130), ""));
}

#[test]
#[ignore = "needs user namespaces"]
fn as_init_it_ends_on_sigterm_while_loading() {
    let (run, _) = frozen_at(Moment::Load, || as_init("run"));
    init_of(&run).signal(SIGTERM);
    let run = run.finish();
    assert_eq!(run.status.code(), Some(143), "{}", run.stderr);
}

#[test]
#[ignore = "needs user namespaces"]
fn as_init_it_reaps_a_grandchild() {
    // A zombie keeps its folder in /proc.
    let script = "orphan=$(sh -c 'sleep 0.3 >/dev/null & echo $!'); echo launcher $PPID
                  for _ in $(seq 600); do [ -e /proc/$orphan ] || exit 0; sleep 0.1; done; exit 1";
    let launch = as_init("exec").args(["--device", "cpu", "--", "sh", "-c", script]);
    assert_eq!(launch.succeeds(), "[rank 0] launcher 1\n");
}

/// Two ranks that print `asked` on SIGTERM, and then run `reaction`.
fn asked_to_end(reaction: &str) -> Running {
    let script =
        format!("trap 'echo asked; {reaction}' TERM; echo up; while :; do sleep 0.05; done");
    let launch = Launch::exec_on_cpu(2).option("--max-restarts", "3");
    let mut run = launch.args(["--", "sh", "-c", &script]).start();
    run.wait_until(|run| run.stdout().matches("up").count() == 2);
    run.process().signal(SIGTERM);
    run.wait_until(|run| run.stdout().contains("asked"));
    run
}

#[test]
fn a_program_is_asked_to_end_and_killed_if_it_will_not() {
    for reaction in ["exit 1", ":"] {
        let run = asked_to_end(reaction).finish();
        assert_eq!(run.status.code(), Some(143), "{}", run.stderr);
        assert_eq!(["up", "asked"].map(|word| run.stdout.matches(word).count()), [2, 2]);
    }
}

#[test]
fn a_second_signal_forces_the_end() {
    let run = asked_to_end(":");
    run.process().signal(SIGINT);
    // At the end of the grace, the code would have been the first signal's.
    assert_eq!(run.finish().status.code(), Some(130));
}
