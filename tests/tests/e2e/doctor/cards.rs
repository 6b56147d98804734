//! What is read from the cards, and cards that run no kernel.

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{Fault, Injection, Moment};
use serde_json::json;

use super::rig::{Rig, SHORT_TIMEOUT, assert_finding, column, refusal};

/// The first two share a bridge. The third is hot, narrow and far away.
const WORKSTATION: &str = "\
driver 580.95.05 13000
pcie GPU-a 1 16 4 16
pcie GPU-b 4 16 4 16
pcie GPU-c 4 4 4 16
power GPU-a 350000 350000 0x1
power GPU-b 350000 350000 0
power GPU-c 250000 350000 0x24
sensors GPU-a 0 35
sensors GPU-c 99 91
nvlinks GPU-a 2 2 2 2
nvlinks GPU-b 1 1 1 1
pair GPU-a GPU-b 30 0 0
pair GPU-a GPU-c 50 1 5
pair GPU-b GPU-c 40 1 5
copy GPU-a GPU-c refused
copy GPU-c GPU-b refused";

#[test]
fn the_report_has_each_cards_figures_and_each_pairs_path() {
    let rig = Rig::new(3, WORKSTATION, &[]);
    let report = rig.doctor().json();
    assert_eq!((&report["version"], &report["ok"]), (&json!(1), &json!(true)));
    let path = rig.path("libnvidia-ml.so.1").canonicalize().unwrap();
    let driver = json!({"version": "580.95.05", "cuda": [13, 0], "path": path, "cards": 3});
    assert_eq!(report["driver"], driver);
    assert_eq!(column(&report["ranks"], "kernel"), json!(["ran", "ran", "ran"]));

    let (cards, pairs) = (&report["cards"], &report["pairs"]);
    assert_eq!(cards[0]["pcie"], json!({"generation": 1, "width": 16}));
    assert_eq!(cards[2]["pcie_max"], json!({"generation": 4, "width": 16}));
    assert_eq!(column(cards, "celsius"), json!([35, null, 91]));
    assert_eq!(column(cards, "slowdowns"), json!([["idle"], [], ["heat", "power_limit"]]));
    assert_eq!(column(pairs, "gpus"), json!([[0, 1], [0, 2], [1, 2]]));
    assert_eq!(column(pairs, "nvlinks"), json!([4, 0, 0]));
    assert_eq!(column(pairs, "pcie_path"), json!(["host_bridge", "numa_nodes", "host_bridges"]));
    assert_eq!(column(pairs, "advertised"), json!([true, false, false]));
    assert_eq!(column(pairs, "copy"), json!(["intact", "unavailable", "unavailable"]));

    assert_finding(&report, "warning", "GPU 2 is throttled by heat, at 91 °C", "fans");
    assert_finding(&report, "warning", "limit of 250 W", "nvidia-smi -i 2 -pl 350");
    assert_finding(&report, "warning", "GPU 2 has 4 of 16 PCIe lanes", "slot");
    assert!(!report["findings"].to_string().contains("GPU 0"), "{report:#}");
}

#[test]
fn the_text_follows_the_selections_order() {
    let text = Rig::new(3, WORKSTATION, &[]).doctor().option("--gpus", "2,0").succeeds();
    let lines: Vec<_> =
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for line in [
        "0 NVIDIA Fake 23000 1.0 x16 4.0 x16 ? 35 350 none (idle)",
        "2 NVIDIA Fake 23000 4.0 x4 4.0 x16 ? 91 250 heat, power limit",
        "Path GPU 2 GPU 0",
        "GPU 2 - across NUMA",
        "GPU 0 no, unavailable -",
        "Note the selection has 2 of 3 GPUs; no other was examined",
        "Fix: unless that is meant, run `sudo nvidia-smi -i 2 -pl 350`",
    ] {
        assert!(lines.iter().any(|it| it == line), "no {line:?} in:\n{text}");
    }
}

#[test]
fn links_to_a_switch_count_and_links_to_an_unselected_card_do_not() {
    let links = "nvlinks GPU-a 200 200 201\nnvlinks GPU-b 200 201 201\n";
    for (nvlink_status, expected) in [(0, 3), (5, 0)] {
        let rig = Rig::new(2, &format!("{links}pair GPU-a GPU-b 50 0 {nvlink_status}"), &[]);
        assert_eq!(rig.doctor().json()["pairs"][0]["nvlinks"], expected);
    }
}

#[test]
fn one_card_has_no_pair_even_when_ranks_share_it() {
    let rig = Rig::new(1, "", &[]);
    assert_eq!(rig.doctor().json()["findings"], json!([]));
    let shared = rig.doctor().args(["--share-gpu", "--ranks", "2"]).json();
    assert_eq!(column(&shared["ranks"], "uuid"), json!(["GPU-a", "GPU-a"]));
    assert_eq!((column(&shared["cards"], "index"), &shared["pairs"]), (json!([0]), &json!([])));
}

#[test]
fn each_bad_card_is_named_and_the_others_are_still_examined() {
    let injections = [
        Injection::always(1, Moment::Open, Fault::Raise(libc::SIGSEGV)),
        Injection::always(
            2,
            Moment::Open,
            Fault::fail(FailureKind::OutOfMemory, "0 bytes are free"),
        ),
        Injection::always(3, Moment::Open, Fault::OpenCard("GPU-a".into())),
    ];
    let report = refusal(Rig::new(5, "", &injections).doctor());
    let kernels = json!(["ran", "died", "out_of_memory", "failed", "ran"]);
    assert_eq!(column(&report["ranks"], "kernel"), kernels);
    assert_finding(&report, "error", "GPU 1 crashed with SIGSEGV", "Xid");
    assert_finding(&report, "error", "GPU 2 ran no kernel: 0 bytes are free", "end the processes");
    assert_finding(&report, "error", "GPU 3 ran no kernel: it opened another card", "--gpus");
    for pair in report["pairs"].as_array().unwrap() {
        assert_eq!(pair["copy"], if pair["gpus"] == json!([0, 4]) { "intact" } else { "untested" });
    }
}

#[test]
fn a_card_that_hangs_is_a_finding() {
    let rig = Rig::new(2, "", &[Injection::always(1, Moment::Open, Fault::Stall)]);
    let report = refusal(rig.doctor().option("--step-timeout", SHORT_TIMEOUT));
    assert_finding(&report, "error", "GPU 1 ran no kernel within 8s", "Xid");
}
