use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{Fault, Injection, Moment, SCRIPT_FILE};
use crynux_tests::{Launch, Mode, Served};
use serde_json::{Value, json};

use super::rendezvous::Rendezvous;
use crate::stand_ins::{Rig, assert_exit, assert_recovered, wait_until};

fn machine(rig: &Rig, rendezvous: &Rendezvous, number: usize, command: &str) -> Launch {
    let launch = rig.with_stand_ins(Launch::new(command).on_cpu(1), Mode::TensorParallel);
    rendezvous.machine(number, launch)
}

fn complete(served: &Served) -> (u16, Value) {
    let reply =
        served.post("/v1/completions", &json!({"prompt": "w4", "max_tokens": 8, "seed": 1}));
    (reply.status, reply.json())
}

#[test]
fn a_rank_that_dies_on_another_machine_is_replaced() {
    let rig = Rig::new(&[Injection::once(1, Moment::Token(5), Fault::Raise(libc::SIGKILL))]);
    let rendezvous = Rendezvous::new();
    let second = rig.streaming(machine(&rig, &rendezvous, 1, "run")).start();
    assert_recovered(
        &rig.stream(machine(&rig, &rendezvous, 0, "run")),
        &["machine 1 (", "SIGKILL"],
    );
    assert!(second.finish().status.success());
    assert_eq!(rig.count("Start"), [1, 2, 0]);
}

#[test]
fn a_lost_machine_fails_a_run_by_name() {
    let rig = Rig::new(&[Injection::always(1, Moment::Token(5), Fault::Stall)]);
    let rendezvous = Rendezvous::new();
    let [first, second] =
        [0, 1].map(|it| rig.streaming(machine(&rig, &rendezvous, it, "run")).start());
    wait_until(|| rig.count("Token(5)")[1] == 1);
    second.process().signal(libc::SIGKILL);
    assert_exit(&first.finish(), 4, &["machine 1 (", "is lost"]);
    second.finish();
}

#[test]
fn a_server_fails_tasks_while_a_machine_is_away_and_serves_when_it_is_back() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let serve = |number| rig.with_model(machine(&rig, &rendezvous, number, "serve"));
    let second = serve(1).start();
    let mut served = Served::start(serve(0));
    let (status, before) = complete(&served);
    assert_eq!(status, 200, "{before}");

    second.process().signal(libc::SIGKILL);
    second.finish();
    wait_until(|| served.get("/ready").status == 503);
    let (status, failure) = complete(&served);
    assert_eq!((status, &failure["error"]["code"]), (503, &json!("machine_lost")), "{failure}");
    assert!(failure["error"]["message"].as_str().unwrap().contains("machine 1 ("), "{failure}");

    let second = serve(1).start();
    served.wait_until_ready();
    assert_eq!(complete(&served).1["choices"], before["choices"]);
    assert_eq!(rig.count("Load"), [1, 2, 0]);

    served.launch.process().signal(libc::SIGTERM);
    assert!(served.launch.finish().status.success() && second.finish().status.success());
}

#[test]
fn a_follower_waits_for_a_leader_that_was_killed() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let serve = |number| rig.with_model(machine(&rig, &rendezvous, number, "serve"));
    let mut second = serve(1).start();
    let before = complete(&Served::start(serve(0)));
    second.wait_until(|it| it.stderr().contains("the first machine is lost"));
    wait_until(|| second.descendants().is_empty());
    let after = complete(&Served::start(serve(0)));
    assert_eq!((after.0, &after.1["choices"]), (200, &before.1["choices"]));
}

#[test]
fn a_server_is_not_ready_when_a_machine_is_lost_after_a_failed_load() {
    let refusal = Fault::fail(FailureKind::OutOfMemory, "no room");
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let serve = |number| rig.with_model(machine(&rig, &rendezvous, number, "serve"));
    let second = serve(1).start();
    let mut served = Served::start(serve(0));
    served.wait_until_ready();

    // Only a new process reads the script.
    rig.write(SCRIPT_FILE, json!([Injection::always(1, Moment::Load, refusal)]).to_string());
    second.descendants()[0].signal(libc::SIGKILL);
    served.launch.wait_until(|launch| launch.stderr().contains("no room"));
    second.process().signal(libc::SIGKILL);
    second.finish();
    wait_until(|| complete(&served).1["error"]["code"] == "machine_lost");
    assert_eq!(served.get("/ready").status, 503);

    rig.write(SCRIPT_FILE, "[]");
    let _second = serve(1).start();
    served.wait_until_ready();
    assert_eq!(complete(&served).0, 200);
}
