//! The checks on a card before a new process gets it, and when the card is given up.

use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::plan::Mode::DeviceMap;

use super::process::Condition;
use super::simulation::{FREE_CARD, Simulation};
use crate::devices::CardHealth;
use crate::ranks::supervisor::{HaltReason, Phase};

fn after_a_kill_on(card: CardHealth) -> Simulation {
    let mut sim = Simulation::serving(DeviceMap);
    sim.slots[1].card = card;
    sim.end(1, libc::SIGKILL);
    sim
}

#[track_caller]
fn assert_given_up(mut sim: Simulation, cause: &str) {
    assert!(sim.serves(), "{:?}", sim.halt);
    assert!(sim.supervisor.is_lost(1));
    assert!(sim.warnings.last().unwrap().contains(cause), "{:?}", sim.warnings);
    assert_eq!((sim.slots[0].spawns, sim.slots[2].spawns), (1, 1));
}

#[test]
fn a_new_rank_waits_for_the_old_ones_memory() {
    let mut sim = after_a_kill_on(CardHealth::Present { free_bytes: 1 });
    sim.run_for(Duration::from_secs(20));
    assert_eq!(sim.spawns(), [1, 1, 1]);
    sim.slots[1].card = FREE_CARD;
    assert!(sim.serves());
    assert_eq!(sim.spawns(), [1, 2, 1]);
}

#[test]
fn a_card_whose_memory_never_comes_free_is_given_up() {
    let sim = after_a_kill_on(CardHealth::Present { free_bytes: 1 << 20 });
    assert_given_up(sim, "after 30s its card has 1");
}

#[test]
fn a_card_that_nvml_calls_lost_is_given_up() {
    let sim = after_a_kill_on(CardHealth::Lost("it fell".into()));
    assert_given_up(sim, "rank 1 (GPU-1) has lost its card: it fell");
}

#[test]
fn a_rank_that_outlives_sigkill_is_not_awaited_for_ever() {
    let mut sim = Simulation::serving(DeviceMap);
    sim.slots[1].is_unkillable = true;
    sim.set_condition(1, Condition::Stalled);
    assert_given_up(sim, "has not exited 30s after SIGKILL");
}

#[test]
fn a_rank_that_keeps_dying_backs_off_and_loses_its_card() {
    for phase in [Phase::Loading, Phase::Serving] {
        let mut sim = Simulation::new(DeviceMap, 10);
        let mut deaths = Vec::new();
        for _ in 0..5 {
            sim.run_until(|sim| sim.supervisor.phase() == phase && sim.slots[1].process.is_some());
            sim.end(1, libc::SIGABRT);
            deaths.push(sim.now);
        }
        // Before a task comes, under which the last death would not count.
        sim.run_until(|sim| sim.slots[1].events.is_empty());
        assert!(deaths[4] - deaths[3] > deaths[1] - deaths[0]);
        assert_given_up(sim, "has died 5 times in a row; the last time it crashed with SIGABRT");
    }
}

#[test]
fn lost_telemetry_matters_only_if_the_new_rank_cannot_start() {
    let silent = CardHealth::Unknown("no answer".into());
    let mut sim = after_a_kill_on(silent.clone());
    assert!(sim.serves());
    sim.end(1, libc::SIGSEGV);
    assert!(sim.serves());

    let mut sim = after_a_kill_on(silent);
    sim.run_until(|sim| sim.slots[1].spawns == 2);
    sim.fail(1, FailureKind::Configuration);
    assert!(!sim.serves());
    assert!(matches!(sim.halt, Some(HaltReason::DeviceLost(text)) if text.contains("recreate")));
}
