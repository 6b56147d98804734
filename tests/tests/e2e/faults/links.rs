//! Links that fail their check are tried again in safer ways, before any weights load.

use crynux_protocol::failure::FailureKind;
use crynux_tests::Mode::{DeviceMap, TensorParallel};
use crynux_tests::injection::{Fault, Injection, Moment, TRANSPORTS};
use crynux_tests::{Launch, Mode};

use crate::stand_ins::{Rig, SHORT_TIMEOUT, assert_exit, assert_recovered};

type Settings = &'static [(&'static str, &'static str)];

const NO_PEER_ACCESS: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
const NO_CUMEM: (&str, &str) = ("NCCL_CUMEM_ENABLE", "0");
/// What tells each rung from those above it.
const RUNGS: [Settings; 8] = [
    &[(TRANSPORTS, "peer,host,nccl")],
    &[(TRANSPORTS, "peer,host")],
    &[(TRANSPORTS, "host")],
    &[(TRANSPORTS, "nccl")],
    &[NO_PEER_ACCESS],
    &[("NCCL_CUMEM_HOST_ENABLE", "0")],
    &[NO_CUMEM],
    &[NO_PEER_ACCESS, NO_CUMEM],
];

fn wrong_values() -> Fault {
    Fault::fail(FailureKind::Corruption, "an all-reduce gave wrong values")
}

fn cured_by(settings: Settings, fault: Fault) -> Injection {
    let injection = Injection::always(1, Moment::Join, fault);
    settings.iter().fold(injection, |injection, (name, value)| injection.unless(name, value))
}

/// No restart is allowed, so a rank that is blamed fails the run.
fn invariant(rig: &Rig, mode: Mode) -> Launch {
    rig.on_cards(mode).option("--numerics", "invariant").option("--max-restarts", "0")
}

#[test]
fn an_error_or_a_crash_in_a_join_reaches_each_rung_in_turn() {
    let error = Fault::fail(FailureKind::Collective, "unhandled cuda error");
    for fault in [error, Fault::Raise(libc::SIGSEGV)] {
        for (above, settings) in RUNGS.into_iter().enumerate() {
            let rig = Rig::new(&[cured_by(settings, fault.clone())]);
            let finished = rig.stream(invariant(&rig, TensorParallel));
            assert_recovered(&finished, &[]);
            assert_eq!(finished.stderr.matches("trying once more").count(), above, "{settings:?}");
            assert_eq!((rig.count("Start"), rig.count("Load")), ([above + 1; 3], [1; 3]));
        }
    }
}

#[test]
fn a_hang_or_wrong_values_take_the_same_ladder() {
    for fault in [Fault::Stall, wrong_values()] {
        let rig = Rig::new(&[cured_by(&[NO_CUMEM], fault)]);
        let launch = rig.on_cards(TensorParallel).option("--step-timeout", SHORT_TIMEOUT);
        let finished = rig.stream(launch.option("--max-restarts", "0"));
        assert_recovered(&finished, &["peer access off", "IOMMU", "WSL2"]);
        // Sums under `reference` have no use for our own exchanges.
        assert_eq!((rig.count("Start"), rig.count("TRANSPORTS=nccl")[1]), ([4; 3], 4));
        assert_eq!((rig.count("NCCL_P2P_DISABLE=1"), rig.count("Load")), ([1; 3], [1; 3]));
    }
}

#[test]
fn links_that_stay_wrong_never_serve() {
    let rig = Rig::new(&[cured_by(&[], wrong_values())]);
    let finished = rig.stream(invariant(&rig, TensorParallel));
    assert_exit(&finished, 5, &["rank 1 (GPU-b)", "wrong values", "no other way is left", "IOMMU"]);
    assert_eq!((rig.count("Start"), rig.count("Load")), ([RUNGS.len(); 3], [0; 3]));
}

#[test]
fn the_warning_of_a_failed_join_has_what_nccl_printed() {
    let warning = Fault::Print("NCCL WARN Cuda failure 1".into(), 1);
    let faults = [warning, Fault::fail(FailureKind::Collective, "unhandled cuda error")];
    let rig = Rig::new(&faults.map(|fault| cured_by(&[NO_PEER_ACCESS], fault)));
    let words = ["NCCL WARN Cuda failure 1", "unhandled cuda error", "NCCL_P2P_DISABLE=1"];
    assert_recovered(&rig.stream(rig.on_cards(TensorParallel)), &words);
}

#[test]
fn a_device_map_needs_nccl_only_if_our_exchanges_fail() {
    for (rung, joins) in [(1, 1), (3, 3)] {
        let rig = Rig::new(&[cured_by(RUNGS[rung], Fault::Raise(libc::SIGSEGV))]);
        assert_recovered(&rig.stream(rig.on_cards(DeviceMap)), &[]);
        assert_eq!(rig.count("Join")[1], joins);
    }
}

#[test]
fn a_named_exchange_is_the_only_one_tried() {
    for name in ["peer", "host"] {
        let rig = Rig::new(&[cured_by(&[], wrong_values())]);
        let finished = rig.stream(invariant(&rig, TensorParallel).option("--exchange", name));
        assert_exit(&finished, 5, &["wrong values", "use --exchange auto"]);
        assert_eq!((rig.count("Join")[1], rig.count(&format!("{TRANSPORTS}={name}"))[1]), (1, 1));
    }
}

#[test]
fn the_variable_that_forbids_nccls_direct_copies_forbids_ours() {
    for (mode, transports) in
        [(TensorParallel, "TRANSPORTS=host,nccl"), (DeviceMap, "TRANSPORTS=host")]
    {
        let rig = Rig::new(&[]);
        assert_recovered(&rig.stream(invariant(&rig, mode).env(NO_PEER_ACCESS.0, "1")), &[]);
        assert_eq!((rig.count("Join"), rig.count(transports)), ([1; 3], [1; 3]));
    }
}

#[test]
fn launchers_side_by_side_share_no_port() {
    let run = || {
        let rig = Rig::new(&[]);
        let launch = rig.on_cards(TensorParallel).env("NCCL_COMM_ID", "inherited");
        assert_recovered(&rig.stream(launch), &[]);
        assert_eq!(rig.count("NCCL_COMM_ID=inherited"), [0; 3]);
        for setting in ["NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0"] {
            assert_eq!(rig.count(setting), [1; 3], "{setting}");
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(run);
        run();
    });
}
