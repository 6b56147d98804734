//! An ordinary PyTorch training script runs under `exec`, and resumes after a kill.

use std::path::Path;

use crynux_tests::{Finished, Launch, Running, workspace};

fn train(checkpoint: &Path) -> Running {
    let launch = Launch::exec_on_cpu(2).option("--max-restarts", "1").arg("--");
    let script = ["scripts/python", "tests/fixtures/train_ddp.py"];
    launch
        .args(script.map(|path| workspace().join(path)))
        .option("--checkpoint", checkpoint)
        .start()
}

/// The digest that both ranks print.
fn weights(run: &Finished) -> &str {
    assert!(run.status.success(), "{}", run.stderr);
    let [first, second] = ["[rank 0] weights ", "[rank 1] weights "]
        .map(|start| run.stdout.lines().find_map(|line| line.strip_prefix(start)));
    assert_eq!(first, second);
    first.expect("a digest")
}

#[test]
fn training_resumes_to_the_weights_of_a_quiet_run() {
    let folder = tempfile::tempdir().unwrap();
    // Side by side, so that they would meet if they shared a port.
    let [quiet, mut harmed] =
        ["quiet.pt", "harmed.pt"].map(|name| train(&folder.path().join(name)));
    harmed.wait_until(|run| run.stdout().contains("[rank 0] epoch 1 saved"));
    let mut processes = harmed.descendants().into_iter();
    let victim = processes.find(|process| process.variable("RANK").as_deref() == Some("1"));
    victim.expect("rank 1 is training").signal(libc::SIGKILL);

    let (quiet, harmed) = (quiet.finish(), harmed.finish());
    assert_eq!(weights(&harmed), weights(&quiet));
    assert!(harmed.stderr.contains("rank 1 was killed by SIGKILL; starting"), "{}", harmed.stderr);
    assert!(harmed.stdout.contains("[rank 1] resuming at epoch"), "{}", harmed.stdout);
    assert!(!quiet.stdout.contains("resuming"), "{}", quiet.stdout);
}
