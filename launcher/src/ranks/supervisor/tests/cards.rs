//! What is asked of a card before a new process gets it, and when it is given up.

use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::plan::Mode::DeviceMap;

use super::process::Condition;
use super::simulation::{ROOMY, World};
use crate::devices::CardHealth;
use crate::ranks::supervisor::{Halt, Phase};

fn after_a_kill_on(card: CardHealth) -> World {
    let mut world = World::serving(DeviceMap);
    world.slots[1].card = card;
    world.end(1, libc::SIGKILL);
    world
}

#[track_caller]
fn assert_given_up(mut world: World, cause: &str) {
    assert!(world.serves(), "{:?}", world.halt);
    assert!(world.supervisor.is_lost(1));
    assert!(world.said.last().unwrap().contains(cause), "{:?}", world.said);
    assert_eq!((world.slots[0].spawns, world.slots[2].spawns), (1, 1));
}

#[test]
fn a_new_rank_waits_for_the_old_ones_memory() {
    let mut world = after_a_kill_on(CardHealth::Present { free_bytes: 1 });
    world.run_for(Duration::from_secs(20));
    assert_eq!(world.spawns(), [1, 1, 1]);
    world.slots[1].card = ROOMY;
    assert!(world.serves());
    assert_eq!(world.spawns(), [1, 2, 1]);
}

#[test]
fn a_card_whose_memory_never_comes_free_is_given_up() {
    let world = after_a_kill_on(CardHealth::Present { free_bytes: 1 << 20 });
    assert_given_up(world, "after 30s its card has 1");
}

#[test]
fn a_card_that_nvml_calls_lost_is_given_up() {
    let world = after_a_kill_on(CardHealth::Lost("it fell".into()));
    assert_given_up(world, "rank 1 (GPU-1) has lost its card: it fell");
}

#[test]
fn a_rank_that_outlives_sigkill_is_not_awaited_for_ever() {
    let mut world = World::serving(DeviceMap);
    world.slots[1].is_unkillable = true;
    world.afflict(1, Condition::Stalled);
    assert_given_up(world, "has not exited 30s after SIGKILL");
}

#[test]
fn a_rank_that_keeps_dying_backs_off_and_loses_its_card() {
    for phase in [Phase::Loading, Phase::Serving] {
        let mut world = World::new(DeviceMap, 10);
        let mut deaths = Vec::new();
        for _ in 0..5 {
            world.run_until(|world| {
                world.supervisor.phase() == phase && world.slots[1].process.is_some()
            });
            world.end(1, libc::SIGABRT);
            deaths.push(world.now);
        }
        // Before a task comes, under which the last death would not count.
        world.run_until(|world| world.slots[1].events.is_empty());
        assert!(deaths[4] - deaths[3] > deaths[1] - deaths[0]);
        assert_given_up(world, "has died 5 times in a row; the last time it crashed with SIGABRT");
    }
}

#[test]
fn lost_telemetry_matters_only_if_the_new_rank_cannot_start() {
    let silent = CardHealth::Unknown("no answer".into());
    let mut world = after_a_kill_on(silent.clone());
    assert!(world.serves());
    world.end(1, libc::SIGSEGV);
    assert!(world.serves());

    let mut world = after_a_kill_on(silent);
    world.run_until(|world| world.slots[1].spawns == 2);
    world.fail(1, FailureKind::Configuration);
    assert!(!world.serves());
    assert!(matches!(world.halt, Some(Halt::DeviceLost(text)) if text.contains("recreate")));
}
