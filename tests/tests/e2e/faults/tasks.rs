//! A bad task fails alone, and those around it get their bytes.

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{Fault, Injection, Moment};
use crynux_tests::{Launch, Mode, Served};
use serde_json::json;

use crate::stand_ins::{MODES, Rig, assert_exit};

/// Runs a task that sets off `fault` on the slots between two that do not.
#[track_caller]
fn assert_fails_alone(mode: Mode, slots: &[usize], fault: &Fault, words: &[&str]) -> Rig {
    let injection =
        |&slot: &usize| Injection::always(slot, Moment::Token(4), fault.clone()).under(13);
    let rig = Rig::new(&slots.iter().map(injection).collect::<Vec<_>>());
    let launch = rig.on_cpu(mode).option("--max-restarts", "2");
    let (finished, results) = rig.run_tasks(launch, &["w4", "w5 w13", "w6"]);
    assert_exit(&finished, 1, &[&["1 of 3 tasks failed", "task-1.json"], words].concat());

    let quiet = Rig::new(&[]);
    assert_eq!(results.len(), 2);
    assert_eq!(results, quiet.run_tasks(quiet.on_cpu(mode), &["w4", "w6"]).1);
    rig
}

#[test]
fn a_task_that_crashes_a_rank_twice_fails_alone() {
    for mode in MODES {
        let words = ["crashed twice while running this task", "rank 1 (CPU) crashed with SIGABRT"];
        let rig = assert_fails_alone(mode, &[1], &Fault::Raise(libc::SIGABRT), &words);
        assert_eq!(rig.count("Start"), [1, 3, 1]);
    }
}

#[test]
fn no_number_of_bad_requests_ends_the_server_or_is_tried_again() {
    let rig =
        Rig::new(&[Injection::always(1, Moment::Token(0), Fault::Raise(libc::SIGABRT)).under(13)]);
    let launch = rig.with_stand_ins(Launch::new("serve").on_cpu(3), Mode::TensorParallel);
    let served = Served::start(rig.with_model(launch).option("--max-restarts", "1"));
    let complete = |prompt| served.post("/v1/completions", &json!({"prompt": prompt, "seed": 1}));
    let before = complete("w4").json();
    for _ in 0..6 {
        let reply = complete("w13");
        assert_eq!((reply.status, reply.header("x-should-retry")), (500, Some("false")));
    }
    assert_eq!(complete("w4").json()["choices"], before["choices"]);
    assert_eq!(rig.count("Start"), [1, 13, 1]);
}

#[test]
fn a_card_that_crashes_under_any_task_is_given_up_and_costs_one_task() {
    let rig = Rig::new(&[Injection::always(1, Moment::Token(4), Fault::Raise(libc::SIGABRT))]);
    let (finished, results) = rig.run_tasks(rig.on_cards(Mode::DeviceMap), &["w4", "w5", "w6"]);
    assert_exit(&finished, 1, &["1 of 3 tasks failed", "crashed twice"]);
    assert!(finished.stderr.contains("has died 5 times in a row"), "{}", finished.stderr);
    assert_eq!((results.len(), rig.count("Start")), (2, [1, 7, 1]));
}

#[test]
fn a_task_that_trips_every_rank_at_once_fails_alone() {
    let assertion = Fault::fail(FailureKind::Fault, "device-side assert triggered");
    assert_fails_alone(Mode::TensorParallel, &[0, 1, 2], &assertion, &["device-side assert"]);
}

#[test]
fn out_of_memory_fails_one_task_with_the_amounts_and_no_rank() {
    let amounts = "Tried to allocate 2.00 GiB, of which 1.25 GiB is free";
    for mode in MODES {
        let fault = Fault::fail(FailureKind::OutOfMemory, amounts);
        let rig = assert_fails_alone(mode, &[2], &fault, &["out of memory", "rank 2", amounts]);
        assert_eq!((rig.count("Start"), rig.count("Load")), ([1; 3], [1; 3]));
    }
}

#[test]
fn a_rerun_that_gives_another_token_is_no_result() {
    let kill = Injection::once(0, Moment::Token(5), Fault::Raise(libc::SIGKILL));
    let rig = Rig::new(&[Injection::once(2, Moment::Token(2), Fault::Disagree), kill]);
    let (finished, results) = rig.run_tasks(rig.on_cpu(Mode::DeviceMap), &["w4"]);
    assert_exit(&finished, 1, &["gave a different token at step 3"]);
    assert!(results.is_empty());
}
