//! A short chaos run. The program checks the bytes, the survivors and the leaks itself.

use crynux_tests::{Launch, launcher};

#[test]
fn faults_of_every_kind_at_every_moment_change_no_byte() {
    // The program then need not ask cargo.
    launcher();
    // The timeout is long so that no healthy rank of a loaded machine is taken for stuck.
    let chaos = Launch::of(env!("CARGO_BIN_EXE_chaos")).env("CRYNUX_TESTS_PREBUILT", "1");
    let chaos = chaos.option("--faults", "16");
    let report = chaos.option("--step-timeout", "8").arg("--verbose").succeeds();
    assert_eq!(report.matches(" cached tokens, ").count(), 2, "{report}");

    let table = report.lines().skip_while(|line| !line.starts_with("Rounds")).skip(1).take(5);
    let counts = |line: &str| line.split_whitespace().skip(1).map(|n| n.parse().unwrap()).collect();
    let rounds: Vec<Vec<u32>> = table.map(counts).collect();
    assert!(rounds.iter().all(|moment| moment.iter().any(|&count| count > 0)), "{report}");
    assert!((0..4).all(|kind| rounds.iter().any(|moment| moment[kind] > 0)), "{report}");
}
