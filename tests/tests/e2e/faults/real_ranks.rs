//! A kill under `invariant`, whose paged cache must be forgotten and filled again.

use crynux_tests::{Launch, SMOLLM2, fetch};

fn story(ranks: usize, mode: &str) -> Launch {
    let launch = Launch::run_on_cpu(ranks).option("--numerics", "invariant").option("--mode", mode);
    let launch = launch.option("--prompt", "Write a long story about a lighthouse.");
    launch.option("--max-new-tokens", "48")
}

#[test]
fn a_kill_under_invariant_changes_no_byte() {
    fetch(SMOLLM2);
    let quiet = story(1, "device-map").succeeds();
    for mode in ["tensor-parallel", "device-map"] {
        let mut run = story(3, mode).start();
        run.wait_until(|run| !run.stdout().is_empty());
        run.process().freeze();
        run.descendants()[1].signal(libc::SIGKILL);
        run.process().signal(libc::SIGCONT);
        let run = run.finish();
        assert!(run.status.success() && run.stderr.contains("restart 1 of 10"), "{}", run.stderr);
        assert_eq!(run.stdout, quiet);
    }
}
