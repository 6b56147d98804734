//! A short load test. The program checks the answers and the leaks itself.

use crynux_tests::{Launch, launcher};

#[test]
fn many_clients_and_a_kill_change_no_answer() {
    // The program then need not ask cargo.
    launcher();
    let load = Launch::of(env!("CARGO_BIN_EXE_load")).env("CRYNUX_TESTS_PREBUILT", "1");
    let report = load.option("--requests", "200").succeeds();

    let count = |what: &str| -> usize {
        let count = report.lines().find_map(|line| line.strip_suffix(what)?.trim().parse().ok());
        count.unwrap_or_else(|| panic!("no count of {what:?}:\n{report}"))
    };
    let (stayed, left) = (count("stayed, and got their quiet answer"), count("hung up"));
    assert_eq!(stayed + left, 200);
    assert!(stayed > left && left > 0 && count("retries after 429") > 0, "{report}");
}
