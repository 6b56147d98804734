//! Links that fail their check are tried again with safer settings, before any weights load.

use crynux_protocol::failure::FailureKind;
use crynux_tests::Mode::TensorParallel;
use crynux_tests::injection::{Fault, Injection, Moment};

use crate::stand_ins::{Rig, SHORT_TIMEOUT, assert_exit, assert_recovered};

fn wrong_values() -> Injection {
    let failure = Fault::fail(FailureKind::Corruption, "an all-reduce gave wrong values");
    Injection::always(1, Moment::Join, failure)
}

#[test]
fn a_hang_or_wrong_values_turn_peer_access_off() {
    for injection in [Injection::always(1, Moment::Join, Fault::Stall), wrong_values()] {
        let rig = Rig::new(&[injection.unless("NCCL_P2P_DISABLE", "1")]);
        let launch = rig.on_cards(TensorParallel).option("--step-timeout", SHORT_TIMEOUT);
        let finished = rig.stream(launch.option("--max-restarts", "0"));
        assert_recovered(&finished, &["peer access off", "IOMMU"]);
        assert_eq!(rig.count("Start"), [2; 3]);
        assert_eq!((rig.count("NCCL_P2P_DISABLE=1"), rig.count("Load")), ([1; 3], [1; 3]));
    }
}

#[test]
fn links_that_stay_wrong_never_serve() {
    let rig = Rig::new(&[wrong_values()]);
    let finished = rig.stream(rig.on_cards(TensorParallel));
    assert_exit(&finished, 5, &["rank 1 (GPU-b)", "wrong values", "with peer access off too"]);
    assert_eq!((rig.count("Start"), rig.count("Load")), ([2; 3], [0; 3]));
}

#[test]
fn a_join_that_fails_is_tried_with_each_safer_setting_on_every_rank() {
    for (variable, value, starts) in
        [("NCCL_CUMEM_HOST_ENABLE", "0", 2), ("NCCL_P2P_DISABLE", "1", 3)]
    {
        let warning = Fault::Print("NCCL WARN Cuda failure 1".into(), 1);
        let faults = [warning, Fault::fail(FailureKind::Collective, "unhandled cuda error")];
        let rig = Rig::new(
            &faults.map(|fault| Injection::always(2, Moment::Join, fault).unless(variable, value)),
        );
        let setting = format!("{variable}={value}");
        let words = ["NCCL WARN Cuda failure 1", "unhandled cuda error", &setting];
        assert_recovered(&rig.stream(rig.on_cards(TensorParallel)), &words);
        assert_eq!((rig.count("Start"), rig.count(&setting)), ([starts; 3], [1; 3]));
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
