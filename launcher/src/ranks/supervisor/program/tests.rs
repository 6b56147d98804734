//! The `exec` supervisor: restarts, back-off and exit codes.

use std::os::unix::process::ExitStatusExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn with_status(raw: i32) -> Exit {
    Exit { status: ExitStatusExt::from_raw(raw), out_of_memory: false, last_lines: Vec::new() }
}

fn with_code(code: i32) -> Exit {
    with_status(code << 8)
}

fn started(world_size: usize, max_restarts: u32) -> (Group, Instant) {
    let now = Instant::now();
    let mut group = Group::new(world_size, max_restarts, now);
    assert_eq!(group.tick(now), [Action::Start { restarts: 0 }]);
    (group, now)
}

/// Has a lone rank end in the same way after each `lifetime`, and returns the waits to restart.
fn delays(exit: &Exit, lifetime: Duration, max_restarts: u32) -> Vec<u128> {
    let (mut group, mut now) = started(1, max_restarts);
    let next = || {
        let ended = now + lifetime;
        group.exited(0, exit, ended);
        now = group.deadline()?;
        group.tick(now);
        Some((now - ended).as_millis())
    };
    std::iter::from_fn(next).take(10).collect()
}

#[test]
fn survivors_get_sigterm_then_sigkill_and_are_then_given_up() {
    let (mut group, start) = started(3, 5);
    assert_eq!(group.exited(1, &with_code(7), start).last(), Some(&Action::Terminate));
    assert_eq!(group.exited(0, &with_code(1), start), []);
    assert_eq!(group.tick(start + GRACE_PERIOD / 2), []);
    assert_eq!(group.tick(start + GRACE_PERIOD), [Action::Kill]);
    let cause = "rank 1 exited with code 7; rank 2 has not exited 30s after SIGKILL".into();
    let end = Action::End(Err(Failure { cause, code: 7 }));
    assert_eq!(group.tick(start + GRACE_PERIOD + KILL_WAIT), [end]);
}

#[test]
fn a_lost_machine_fails_the_attempt_unless_its_ranks_had_finished() {
    let (mut group, now) = started(4, 0);
    assert_eq!(group.exited(3, &with_code(0), now), []);
    assert_eq!(group.lost(3..4, "the last is lost", now), []);
    assert_eq!(group.lost(1..3, "the second is lost", now), [Action::Terminate]);
    let end = Action::End(Err(Failure { cause: "the second is lost".into(), code: MACHINE_LOST }));
    assert_eq!(group.exited(0, &with_status(libc::SIGTERM), now), [end]);
}

#[test]
fn quick_failures_back_off() {
    assert_eq!(delays(&with_code(1), Duration::ZERO, 4), [0, 100, 200, 400]);
}

#[test]
fn only_attempts_that_were_ended_from_outside_earn_restarts() {
    assert_eq!(delays(&with_code(1), HOUR, 2), [0; 2]);
    assert_eq!(delays(&with_status(libc::SIGKILL), HOUR, 2), [0; 10]);
    assert_eq!(delays(&with_status(libc::SIGKILL), HOUR, 0), [0; 0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn attempts_never_overlap_and_the_first_failure_decides(
        world_size in 1..5_usize,
        max_restarts in 0..4_u32,
        exits in prop::collection::vec((any::<usize>(), 0..4_i32, 0..9_u64), 16),
    ) {
        let (mut group, mut now) = started(world_size, max_restarts);
        let mut running: Vec<_> = (0..world_size).collect();
        let (mut attempts, mut first_code, mut outcome) = (1, None, None);
        for (choice, code, seconds) in exits {
            now += Duration::from_secs(seconds);
            let mut actions = group.tick(now);
            let rank = running.swap_remove(choice % running.len());
            first_code = first_code.or((code != 0).then_some(code));
            actions.extend(group.exited(rank, &with_code(code), now));
            if let Some(due) = group.deadline().filter(|_| running.is_empty()) {
                now = due;
                actions.extend(group.tick(now));
            }
            for action in actions {
                match action {
                    Action::Start { restarts } => {
                        prop_assert!(running.is_empty() && first_code.take().is_some());
                        prop_assert_eq!(restarts, attempts);
                        (running, attempts) = ((0..world_size).collect(), attempts + 1);
                    }
                    Action::Terminate | Action::Kill => prop_assert!(first_code.is_some()),
                    Action::End(end) => outcome = Some(end.err().map(|failure| failure.code)),
                    Action::Warn(_) => {}
                }
            }
            if outcome.is_some() {
                break;
            }
        }
        prop_assert!(running.is_empty());
        prop_assert_eq!(outcome, Some(first_code));
        prop_assert!(attempts <= max_restarts + 1);
        prop_assert!(first_code.is_none() || attempts == max_restarts + 1);
    }
}
