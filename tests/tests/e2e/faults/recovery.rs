//! A fault in mid-task costs the ranks at fault, and no token.

use crynux_protocol::failure::FailureKind;
use crynux_tests::Mode;
use crynux_tests::injection::{Fault, Injection, Moment};

use crate::stand_ins::{MODES, Rig, SHORT_TIMEOUT, assert_exit, assert_recovered};

const KILL: Fault = Fault::Raise(libc::SIGKILL);
const MID_TASK: Moment = Moment::Token(5);

#[test]
fn only_the_rank_at_fault_is_replaced() {
    let cuda_error = Fault::fail(FailureKind::Fault, "CUDA error: an illegal memory access");
    for (moment, fault, words) in [
        (Moment::Join, KILL, "was killed by SIGKILL while joining the group"),
        (Moment::Load, Fault::Exit(7), "exited with code 7 while loading"),
        (Moment::Token(0), Fault::Raise(libc::SIGSEGV), "crashed with SIGSEGV in a prefill of 2"),
        (MID_TASK, KILL, "was killed by SIGKILL while decoding"),
        (MID_TASK, cuda_error, "failed while decoding: CUDA error: an illegal memory access"),
        (MID_TASK, Fault::Garbage, "broke the protocol: a malformed frame"),
    ] {
        for mode in MODES {
            let rig = Rig::new(&[Injection::once(1, moment, fault.clone())]);
            let finished = rig.stream(rig.on_cpu(mode));
            assert_recovered(&finished, &[&format!("rank 1 (CPU) {words}"), "restart 1 of 10"]);
            assert_eq!(rig.count("Start"), [1, 2, 1]);
            assert!(matches!(rig.count("Load"), [1, _, 1]), "a survivor loaded again");
            assert_eq!(rig.report()["restarts"], 1);
        }
    }
}

#[test]
fn a_kill_during_recovery_is_recovered_from() {
    let rig =
        Rig::new(&[Injection::once(0, MID_TASK, KILL), Injection::once(2, Moment::Leave, KILL)]);
    assert_recovered(&rig.stream(rig.on_cpu(Mode::DeviceMap)), &["rank 0", "rank 2"]);
    assert_eq!(rig.count("Start"), [2, 1, 2]);
}

#[test]
fn a_survivor_that_blocks_in_its_clean_up_is_replaced_too() {
    let rig = Rig::new(&[
        Injection::once(1, MID_TASK, KILL),
        Injection::once(2, Moment::Leave, Fault::Stall),
    ]);
    let launch = rig.on_cpu(Mode::TensorParallel).option("--step-timeout", SHORT_TIMEOUT);
    let finished = rig.stream(launch.option("--max-restarts", "1"));
    assert_recovered(&finished, &["rank 2 (CPU) is", "while leaving the group; replacing it too"]);
    assert_eq!(rig.count("Start"), [1, 2, 2]);
}

#[test]
fn a_hang_is_found_by_progress_whether_or_not_the_heart_beats() {
    for (fault, state) in
        [(Fault::Stall, "stuck"), (Fault::Raise(libc::SIGSTOP), "stopped by a signal")]
    {
        let waits = |slot| Injection::once(slot, MID_TASK, Fault::Wait);
        let rig = Rig::new(&[waits(0), waits(1), Injection::once(2, MID_TASK, fault)]);
        let launch = rig.on_cpu(Mode::TensorParallel).option("--step-timeout", SHORT_TIMEOUT);
        let verdict = format!(
            "rank 2 (CPU) is {state} and never reached collective 6 (all-reduce of 192 bytes), \
             where rank 0 waits"
        );
        assert_recovered(&rig.stream(launch), &[&verdict]);
        assert_eq!(rig.count("Start"), [1, 1, 2]);
    }
}

#[test]
fn a_rank_that_skips_a_step_is_replaced() {
    let rig = Rig::new(&[Injection::once(1, MID_TASK, Fault::Skip)]);
    let finished = rig.stream(rig.on_cpu(Mode::TensorParallel));
    assert_recovered(&finished, &["rank 1 (CPU) answered step 6 when step 5 was due"]);
}

#[test]
fn a_failed_collective_or_a_disputed_token_forms_the_group_again() {
    let failure = Fault::fail(FailureKind::Collective, "the sizes differ");
    for (fault, words) in
        [(failure, "the sizes differ"), (Fault::Disagree, "sampled different tokens")]
    {
        let rig = Rig::new(&[Injection::once(0, MID_TASK, fault)]);
        let finished = rig.stream(rig.on_cpu(Mode::TensorParallel));
        assert_recovered(&finished, &[words, "forming the group again"]);
        assert_eq!(
            ["Start", "Load", "Join"].map(|event| rig.count(event)),
            [[1; 3], [1; 3], [2; 3]]
        );
    }
}

#[test]
fn kills_from_outside_spend_only_the_budget() {
    let rig = Rig::new(&[Injection::always(1, MID_TASK, KILL)]);
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap).option("--max-restarts", "6"));
    assert_exit(&finished, 3, &["rank 1 (CPU) was killed by SIGKILL", "--max-restarts is 6"]);
    assert_eq!(rig.count("Start"), [1, 7, 1]);
}
