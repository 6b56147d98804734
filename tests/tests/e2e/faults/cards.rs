//! Cards that go wrong under a running launcher.

use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_tests::Mode::{DeviceMap, TensorParallel};
use crynux_tests::injection::{CARDS_FILE, Fault, Injection, Moment};

use crate::stand_ins::{Rig, assert_exit, assert_recovered, cards, wait_until};

const SOUND: (&str, u32) = ("ok", 24_000);

/// In mid-task NVML starts to say this, and rank 1 meets a CUDA error.
fn fault_with(nvml: String) -> Vec<Injection> {
    let faults =
        [Fault::SetCards(nvml), Fault::fail(FailureKind::Fault, "unspecified launch failure")];
    faults.map(|fault| Injection::once(1, Moment::Token(5), fault)).into()
}

#[test]
fn a_device_map_drops_a_lost_card_and_gives_the_same_bytes() {
    let rig = Rig::new(&fault_with(cards(&[SOUND, ("lost", 0), SOUND])));
    let words = ["rank 1 (GPU-b) has lost its card", "off the bus", "going on with 2 ranks"];
    assert_recovered(&rig.stream(rig.on_cards(DeviceMap)), &words);
    assert_eq!(rig.count("Start"), [1; 3]);

    let quiet = Rig::new(&[]);
    quiet.stream(quiet.on_cards(DeviceMap));
    let report = rig.report();
    assert_eq!(report["fingerprint"], quiet.report()["fingerprint"]);
    assert_eq!([0, 1].map(|rank| &report["ranks"][rank]["device"]), ["GPU-a", "GPU-c"]);
}

#[test]
fn tensor_parallel_exits_and_never_changes_its_bytes() {
    let rig = Rig::new(&fault_with(cards(&[SOUND, ("lost", 0), SOUND])));
    let finished = rig.stream(rig.on_cards(TensorParallel));
    assert_exit(
        &finished,
        4,
        &["rank 1 (GPU-b) has lost its card", "would give different results"],
    );
    assert_eq!(rig.count("Start"), [1; 3]);
}

#[test]
fn invariant_tensor_parallel_goes_on_with_fewer_cards() {
    let rig = Rig::new(&fault_with(cards(&[SOUND, ("lost", 0), SOUND])));
    let finished = rig.stream(rig.on_cards(TensorParallel).option("--numerics", "invariant"));
    assert_recovered(&finished, &["rank 1 (GPU-b) has lost its card", "going on with 2 ranks"]);
    assert_eq!(rig.report()["mode"], "tensor_parallel");
    assert_eq!(rig.count("Start"), [1; 3]);
}

#[test]
fn a_card_whose_rank_keeps_dying_is_dropped() {
    let rig = Rig::new(&[Injection::always(0, Moment::Load, Fault::Raise(libc::SIGBUS))]);
    let words = ["rank 0 (GPU-a) has died 5 times in a row", "going on with 2 ranks"];
    assert_recovered(&rig.stream(rig.on_cards(DeviceMap)), &words);
    assert_eq!(rig.count("Start"), [5, 1, 1]);
}

#[test]
fn a_new_rank_waits_for_the_old_ones_memory() {
    let rig = Rig::new(&fault_with(cards(&[SOUND, ("ok", 0), SOUND])));
    let launch = rig.on_cards(TensorParallel);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| rig.stream(launch));
        wait_until(|| rig.count("Leave")[0] == 1);
        std::thread::sleep(Duration::from_millis(700));
        let starts_while_full = rig.count("Start");
        rig.write("freed", cards(&[SOUND; 3]));
        std::fs::rename(rig.path("freed"), rig.path(CARDS_FILE)).unwrap();
        assert_recovered(&run.join().unwrap(), &["restart 1 of 10"]);
        assert_eq!((starts_while_full, rig.count("Start")), ([1; 3], [1, 2, 1]));
    });
}

#[test]
fn silence_from_nvml_alone_stops_nothing() {
    for nvml in ["init unknown", "init block"] {
        let rig = Rig::new(&fault_with(nvml.into()));
        assert_recovered(&rig.stream(rig.on_cards(TensorParallel)), &["restart 1 of 10"]);
        assert_eq!(rig.count("Start"), [1, 2, 1]);
    }
}

#[test]
fn a_container_that_has_lost_its_gpus_must_be_recreated() {
    let mut injections = fault_with("init unknown".into());
    // The first process opens the card, and no later one can.
    injections.push(Injection::once(1, Moment::Open, Fault::OpenCard("GPU-b".into())));
    injections.push(Injection::always(
        1,
        Moment::Open,
        Fault::fail(FailureKind::Configuration, "no device"),
    ));
    let rig = Rig::new(&injections);
    let finished = rig.stream(rig.on_cards(DeviceMap));
    assert_exit(&finished, 4, &["rank 1 (GPU-b) failed while starting: no device", "recreate"]);
    assert_eq!(rig.count("CUDA_VISIBLE_DEVICES=GPU-b,GPU-a,GPU-c"), [0, 2, 0]);
}

#[test]
fn each_rank_sees_its_own_card_first_and_then_its_peers() {
    let rig = Rig::new(&[]);
    let launch = rig.on_cards(DeviceMap).env("CUDA_VISIBLE_DEVICES", "2,0");
    assert_recovered(&rig.stream(launch), &[]);
    for (slot, peer) in [(0, 1), (1, 0)] {
        let uuids = [slot, peer].map(|slot| rig.report()["ranks"][slot]["device"].take());
        let visible = uuids.each_ref().map(|uuid| uuid.as_str().unwrap()).join(",");
        assert!(rig.journal()[slot].contains(&format!("CUDA_VISIBLE_DEVICES={visible}")));
    }
}

#[test]
fn a_rank_that_opens_another_card_is_refused() {
    let rig = Rig::new(&[Injection::always(2, Moment::Open, Fault::OpenCard("GPU-a".into()))]);
    let finished = rig.stream(rig.on_cards(DeviceMap));
    assert_exit(&finished, 1, &["rank 2 (GPU-c) opened another device: GPU-a"]);
    assert_eq!(rig.count("Load"), [0; 3]);
}

#[test]
fn invariant_tensor_parallel_goes_on_without_a_lost_card() {
    let rig = Rig::new(&fault_with(cards(&[SOUND, ("lost", 0), SOUND])));
    let launch = rig.on_cards(TensorParallel).option("--numerics", "invariant");
    assert_recovered(&rig.stream(launch), &["has lost its card", "going on with 2 ranks"]);
    assert_eq!(rig.report()["mode"], "tensor_parallel");
}
