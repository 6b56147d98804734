//! A rank that cannot start is reported at once, with its own words, and is not tried again.

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{Fault, Injection, Moment};
use crynux_tests::{Launch, Mode};

use crate::stand_ins::{Rig, assert_exit, assert_recovered};

#[test]
fn an_exit_before_connecting_is_reported_with_the_last_of_a_flood() {
    let faults = [
        Fault::Print("noise ".repeat(100), 2000),
        Fault::Print("libtorch_cuda.so: cannot open shared object file".into(), 1),
        Fault::Exit(127),
    ];
    let rig = Rig::new(&faults.map(|fault| Injection::always(1, Moment::Start, fault)));
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap));
    let words = ["rank 1 (CPU) exited with code 127 while starting", "libtorch_cuda.so: cannot"];
    assert_exit(&finished, 1, &words);
    assert_eq!(rig.count("Start")[1], 1);
}

#[test]
fn a_flood_of_output_blocks_no_rank() {
    let flood = Fault::Print("DEBUG noise".repeat(100), 2000);
    let rig = Rig::new(&[Injection::always(0, Moment::Token(3), flood)]);
    assert_recovered(&rig.stream(rig.on_cpu(Mode::DeviceMap)), &[]);
    assert_eq!(rig.report()["restarts"], 0);
}

#[test]
fn a_rank_that_never_connects_meets_a_deadline() {
    let rig = Rig::new(&[Injection::always(0, Moment::Start, Fault::Stall)]);
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap).option("--step-timeout", "0.25"));
    assert_exit(&finished, 1, &["rank 0 (CPU)", "for 1s while starting", "--step-timeout"]);
}

#[test]
fn a_configuration_error_is_never_retried() {
    for (moment, event) in [(Moment::Open, "Open"), (Moment::Join, "Join")] {
        let failure = Fault::fail(FailureKind::Configuration, "no kernels for this card");
        let rig = Rig::new(&[Injection::always(2, moment, failure)]);
        let finished = rig.stream(rig.on_cpu(Mode::TensorParallel));
        assert_exit(&finished, 1, &["rank 2 (CPU) failed", "no kernels for this card"]);
        assert_eq!((rig.count("Start")[2], rig.count(event)[2]), (1, 1));
    }
}

#[test]
fn a_model_that_cannot_load_costs_no_restart() {
    let failure = Fault::fail(FailureKind::OutOfMemory, "tried to allocate 2 GiB");
    let rig = Rig::new(&[Injection::always(0, Moment::Load, failure)]);
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap));
    assert_exit(&finished, 1, &["rank 0 (CPU) failed while loading: tried to allocate 2 GiB"]);
    assert_eq!(rig.count("Start"), [1; 3]);
}

#[test]
fn a_missing_rank_program_is_named() {
    let rig = Rig::new(&[]);
    std::fs::remove_file(rig.path("rank")).unwrap();
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap));
    assert_exit(&finished, 1, &["cannot start rank 0", rig.path("rank").to_str().unwrap()]);
}

#[test]
fn the_libraries_of_each_rank_are_logged() {
    let rig = Rig::new(&[]);
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap).option("--log", "debug"));
    let [first, last] = [0, 2].map(|rank| format!("runs on libtorch 0.0 (nowhere) rank={rank}"));
    assert_recovered(&finished, &[&first, &last]);
}

#[test]
fn a_step_timeout_out_of_range_is_a_usage_error() {
    let launch = Launch::new("run").option("--prompt", "Hi").option("--step-timeout", "0");
    assert_exit(&launch.finish(), 2, &["--step-timeout", "from 0.1 to 86400"]);
}
