use std::fs;

use crynux_tests::injection::CARDS_FILE;
use crynux_tests::{Finished, Launch, Mode};

use super::rendezvous::{Rendezvous, SECRET};
use crate::stand_ins::{Rig, assert_exit, assert_recovered};

fn run(rig: &Rig) -> Launch {
    rig.with_stand_ins(Launch::run_on_cpu(1), Mode::TensorParallel)
}

fn both([first, second]: [(&Rig, Launch); 2]) -> [Finished; 2] {
    let rendezvous = Rendezvous::new();
    let second = second.0.streaming(rendezvous.machine(1, second.1)).start();
    [first.0.stream(rendezvous.machine(0, first.1)), second.finish()]
}

#[test]
fn a_wrong_secret_is_refused_and_stops_nobody_else() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let machine = |number| rig.streaming(rendezvous.machine(number, run(&rig)));
    let first = machine(0).start();
    let wrong_secret = machine(1).env(SECRET.0, "some other long secret").finish();
    assert_exit(&wrong_secret, 1, &["cannot join", "a different secret"]);
    assert_eq!(rig.count("Start"), [0; 3]);

    assert_eq!(machine(1).succeeds(), "");
    assert_recovered(&first.finish(), &["refused 127.0.0.1: it has a different secret"]);
}

#[test]
fn a_copy_of_the_model_may_lie_elsewhere_but_not_differ() {
    let (ours, theirs) = (Rig::new(&[]), Rig::new(&[]));
    let launch = || both([(&ours, run(&ours)), (&theirs, run(&theirs))]);
    assert_recovered(&launch()[0], &[]);

    let weights = theirs.path("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    *bytes.last_mut().unwrap() = 1;
    fs::write(&weights, bytes).unwrap();
    for finished in launch() {
        assert_exit(&finished, 1, &["machine 1 (", weights.to_str().unwrap(), "differs"]);
        assert_eq!(finished.stdout, "");
    }
    assert_eq!(theirs.count("Load"), [0, 1, 0]);
}

#[test]
fn a_relative_folder_is_each_machines_own() {
    let (rendezvous, rigs) = (Rendezvous::new(), [Rig::new(&[]), Rig::new(&[])]);
    rigs[1].write("model.safetensors", "another file");
    let machines = [0, 1].map(|number| {
        let launch = rendezvous.machine(number, run(&rigs[number])).within(rigs[number].path(""));
        launch.args(["--model", ".", "--prompt", "w4", "--max-new-tokens", "2"]).start()
    });
    for machine in machines {
        assert_exit(&machine.finish(), 1, &["machine 1 (", "differs"]);
    }
}

#[test]
fn other_cards_are_refused_by_name() {
    let (ours, theirs) = (Rig::new(&[]), Rig::new(&[]));
    let launches = [&ours, &theirs].map(|rig| (rig, rig.on_cards(Mode::DeviceMap)));
    theirs.write(CARDS_FILE, "card GPU-z ok 24000 24000 NVIDIA Other\n");
    for finished in both(launches) {
        assert_exit(&finished, 1, &["machine 1 (", "has NVIDIA Other", "has NVIDIA Fake"]);
    }
}

#[test]
fn other_libraries_are_refused_even_in_another_replica() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let serve = || rig.with_model(Launch::new("serve").on_cpu(1).option("--listen", "127.0.0.1:0"));
    let stand_in = rig.with_stand_ins(serve(), Mode::DeviceMap).option("--replicas", "2");
    for machine in [rendezvous.machine(0, stand_in).start(), rendezvous.machine(1, serve()).start()]
    {
        assert_exit(&machine.finish(), 1, &["machine 1 (", "libtorch 0.0", "must be the same"]);
    }
}

#[test]
fn a_follower_learns_why_the_leader_could_not_begin() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let machine = |number| {
        let launch = rig.with_model(rendezvous.machine(number, run(&rig))).option("--prompt", "w4");
        launch.option("--report", "/no/such/report.json").start()
    };
    let mut second = machine(1);
    second.wait_until(|it| it.stderr().contains("waiting for the first machine"));
    for machine in [machine(0), second] {
        assert_exit(&machine.finish(), 1, &["cannot write in /no/such"]);
    }
}

#[test]
fn a_machine_that_never_comes_is_named() {
    let rig = Rig::new(&[]);
    for (number, words) in [(0, "no machine with --node-rank 1 has joined"), (1, "cannot reach")] {
        let launch = Rendezvous::new().machine(number, run(&rig));
        assert_exit(&rig.stream(launch.option("--rendezvous-timeout", "0.5")), 1, &[words]);
    }
}
