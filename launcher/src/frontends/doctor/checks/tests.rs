//! Tests of the findings, on made-up facts.

use std::time::Duration;

use super::Level::{Error, Note, Warning};
use super::*;
use crate::devices::{CardDetails, Cpus, Driver, Link, NumaNode, Pcie, PciePath, Slowdown};
use crate::frontends::doctor::facts::{KernelOutcome, Pair, PeerCopy, RankProbe};
use crate::ranks::install::REMEDY;

const TIMEOUT: Duration = Duration::from_secs(60);

fn cpus(range: std::ops::Range<usize>) -> Cpus {
    Cpus(range.collect())
}

/// Two healthy, idle cards, joined by PCIe.
fn healthy() -> Facts {
    let card = |index| CardDetails {
        index,
        uuid: format!("GPU-{index}a"),
        pcie: Some(Pcie { generation: 1, width: 16 }),
        pcie_max: Some(Pcie { generation: 4, width: 16 }),
        numa: Some(NumaNode { id: Some(0), cpus: cpus(0..8) }),
        load_percent: Some(0),
        celsius: Some(88),
        power_limit_w: Some(450),
        default_power_limit_w: Some(450),
        slowdowns: Some(vec![Slowdown::Idle]),
        ..Default::default()
    };
    let probe = |card: CardDetails| RankProbe {
        uuid: Some(card.uuid),
        pinned_to: Some(cpus(0..8)),
        kernel: KernelOutcome::Ran,
    };
    let pcie_path = Some(PciePath::HostBridge);
    let link = Link { gpus: [0, 1], nvlinks: 0, pcie_path, advertised: Some(true) };
    Facts {
        driver: Some(Driver { cuda: Some((13, 0)), cards: 2, ..Default::default() }),
        cards: [0, 1].map(card).into(),
        ranks: [0, 1].map(card).map(probe).into(),
        pairs: vec![Pair { link, copy: PeerCopy::Intact }],
        allowed_cpus: Some(cpus(0..16)),
        ..Default::default()
    }
}

fn on_cpu(kernel: KernelOutcome) -> RankProbe {
    RankProbe { uuid: None, pinned_to: None, kernel }
}

fn findings(change: impl FnOnce(&mut Facts)) -> Vec<Finding> {
    let mut facts = healthy();
    change(&mut facts);
    check(&facts)
}

#[track_caller]
fn assert_one(level: Level, problem: &str, fix: &str, change: impl FnOnce(&mut Facts)) {
    let found = findings(change);
    let is_it = |it: &Finding| it.level == level && it.problem.contains(problem);
    assert!(matches!(&found[..], [it] if is_it(it) && it.fix.contains(fix)), "{found:#?}");
}

#[test]
fn idle_cards_and_missing_readings_give_no_findings() {
    assert_eq!(findings(|_| {}), []);
    let limits = vec![Slowdown::Idle, Slowdown::PowerLimit, Slowdown::ClockSetting];
    assert_eq!(findings(|it| it.cards[0].slowdowns = Some(limits)), []);
    assert_eq!(findings(|it| it.cards[0] = CardDetails::default()), []);
}

#[test]
fn a_failed_kernel_gets_the_fix_for_its_cause() {
    let failed = |why: &str| KernelOutcome::Failed(why.into());
    for (kernel, fix) in [
        (KernelOutcome::Hung(TIMEOUT), "Xid"),
        (KernelOutcome::Died("crashed with SIGSEGV".into()), "Xid"),
        (KernelOutcome::OutOfMemory("out of memory".into()), "end the processes"),
        (failed("libtorch 2.11.0 has no kernels for this card"), "--torch"),
        (failed("libcuda.so.1 is missing: install it"), "NVIDIA_DRIVER_CAPABILITIES"),
    ] {
        assert_one(Error, "a rank on GPU 1 ", fix, |it| it.ranks[1].kernel = kernel);
    }
    assert_one(Error, "busy", "-i 1 -c DEFAULT", |it| {
        (it.ranks[1].kernel, it.cards[1].exclusive) = (failed("busy"), true);
    });
}

#[test]
fn an_old_driver_is_blamed_only_if_ranks_fail() {
    let age = |facts: &mut Facts| facts.driver.as_mut().unwrap().cuda = Some((12, 8));
    assert_eq!(findings(age), []);
    assert_one(Error, "GPU 0 and GPU 1", "only CUDA 12.8", |it| {
        age(it);
        it.ranks.iter_mut().for_each(|probe| probe.kernel = KernelOutcome::Failed("no".into()));
        it.ranks.push(on_cpu(KernelOutcome::Ran));
    });
}

#[test]
fn a_failure_on_the_cpu_too_is_blamed_on_the_installation() {
    assert_one(Error, "GPU 0, GPU 1 and the CPU exited (no libc10.so)", REMEDY, |it| {
        let died = KernelOutcome::Died(format!("exited (no libc10.so; {REMEDY})"));
        it.ranks.iter_mut().for_each(|probe| probe.kernel = died.clone());
        it.ranks.push(on_cpu(died));
    });
}

#[test]
fn bad_peer_access_stops_no_task() {
    for (copy, problem) in [
        (PeerCopy::Corrupt("3 of 9 values".into()), "GPUs 0 and 1 changed 3 of 9"),
        (PeerCopy::Hung(TIMEOUT), "within 60s"),
        (PeerCopy::Failed("no".into()), "failed: no"),
        (PeerCopy::Unavailable, "advertised, but"),
    ] {
        assert_one(Warning, problem, "ACS", |it| it.pairs[0].copy = copy);
    }
    assert_one(Warning, "within", "nvlink -e", |it| {
        (it.pairs[0].copy, it.pairs[0].link.nvlinks) = (PeerCopy::Hung(TIMEOUT), 4);
    });
    assert_one(Note, "within", "keep NCCL_P2P_DISABLE=1", |it| {
        (it.pairs[0].copy, it.peer_access_disabled) = (PeerCopy::Hung(TIMEOUT), true);
    });
    assert_one(Note, "forbids", "without", |it| it.peer_access_disabled = true);
    assert_one(Note, "host memory", "device-map", |it| {
        (it.pairs[0].copy, it.pairs[0].link.advertised) = (PeerCopy::Unavailable, Some(false));
    });
}

#[test]
fn pcie_matters_where_it_joins_cards() {
    let narrow = |facts: &mut Facts| facts.cards[1].pcie = Some(Pcie { generation: 1, width: 4 });
    assert_one(Warning, "GPU 1 has 4 of 16 PCIe lanes", "slot", narrow);
    assert_one(Warning, "only x4", "slot", |it| {
        narrow(it);
        it.cards[1].pcie_max = it.cards[1].pcie;
    });
    assert_one(Note, "slows loading", "slot", |it| {
        narrow(it);
        (it.pairs[0].link.nvlinks, it.pairs[0].link.pcie_path) = (4, Some(PciePath::NumaNodes));
    });
    assert_one(Note, "GPUs 0-1 crosses NUMA", "--gpus", |it| {
        it.pairs[0].link.pcie_path = Some(PciePath::NumaNodes);
    });
    assert_one(Warning, "generation 1 of 4", "firmware", |it| {
        (it.cards[0].load_percent, it.cards[0].slowdowns) = (Some(90), Some(Vec::new()));
    });
}

#[test]
fn throttling_comes_with_its_figures() {
    for (slowdowns, limit, level, problem, fix) in [
        (vec![Slowdown::Heat, Slowdown::Hardware], 450, Warning, "heat, at 88 °C", "fans"),
        (vec![Slowdown::Idle, Slowdown::PowerBrake], 450, Warning, "brake", "cables"),
        (vec![Slowdown::Hardware], 450, Warning, "protection", "cooling"),
        (vec![Slowdown::PowerLimit], 200, Warning, "200 W, below its 450 W", "-i 1 -pl 450"),
        (vec![Slowdown::Idle], 200, Note, "200 W", "-i 1 -pl 450"),
        (vec![Slowdown::PowerLimit], 450, Note, "limit of 450 W", "-d POWER"),
        (vec![Slowdown::ClockSetting], 450, Note, "clocks", "-i 1 -rgc"),
    ] {
        assert_one(level, problem, fix, |it| {
            (it.cards[1].slowdowns, it.cards[1].power_limit_w) = (Some(slowdowns), Some(limit));
        });
    }
}

#[test]
fn too_few_cpus_near_a_card_are_named() {
    assert_one(Warning, "near CPUs 16-23, but the launcher may use only 0-15", "taskset", |it| {
        it.cards[1].numa = Some(NumaNode { id: Some(1), cpus: cpus(16..24) });
    });
    assert_one(Warning, "2 ranks are pinned to 1 CPU (7)", "taskset", |it| {
        it.ranks.iter_mut().for_each(|probe| probe.pinned_to = Some(cpus(7..8)));
    });
}

#[test]
fn shared_memory_matters_only_to_several_ranks_on_cards() {
    let small = || Some("/dev/shm is small; pass --shm-size".to_owned());
    assert_one(Warning, "/dev/shm is small", "--shm-size", |it| it.shm_warning = small());
    for ranks in [vec![on_cpu(KernelOutcome::Ran); 2], healthy().ranks[..1].to_vec()] {
        assert_eq!(findings(|it| (it.shm_warning, it.ranks) = (small(), ranks)), []);
    }
}

#[test]
fn the_worst_comes_first() {
    let found = findings(|it| {
        it.driver.as_mut().unwrap().cards = 3;
        it.nvml_error = Some("it is silent".into());
        it.ranks[0].kernel = KernelOutcome::Hung(TIMEOUT);
    });
    assert_eq!(found.iter().map(|it| it.level).collect::<Vec<_>>(), [Error, Warning, Note]);
}
