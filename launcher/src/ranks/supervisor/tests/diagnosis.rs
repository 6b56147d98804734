//! Who is named for a fault, in what words, and what is no fault at all.

use std::os::unix::process::ExitStatusExt;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::Report;
use crynux_protocol::plan::Mode::{DeviceMap, TensorParallel};

use super::process::Condition;
use super::simulation::{SLOTS, STEP_TIMEOUT, World};
use crate::ranks::host::HostEvent;
use crate::ranks::supervisor::{Blame, Phase};
use crate::util::process::Exit;

#[test]
fn the_rank_that_never_reached_a_collective_is_named() {
    let mut world = World::serving(TensorParallel);
    world.afflict(2, Condition::Stalled);
    let task = world.step(0).unwrap();
    assert!(world.serves());
    let verdict = "rank 2 (GPU-2) is stuck and never reached collective 3 (all-reduce of 4096 \
                   bytes), where rank 0 waits (it last finished collective 2 (all-reduce of 4096 \
                   bytes); no progress for 2s while decoding); replacing it, restart 1 of 10";
    assert_eq!(world.said, [verdict]);
    assert_eq!(world.blamed, [(task, Blame::Crash)]);
}

#[test]
fn a_stopped_stage_is_named_with_the_stage_that_waits_for_it() {
    let mut world = World::serving(DeviceMap);
    world.afflict(1, Condition::Stopped);
    assert!(world.serves());
    let verdict = "rank 1 (GPU-1) is stopped by a signal and keeps rank 2 waiting in collective 3";
    assert!(world.said[0].starts_with(verdict), "{:?}", world.said);
    assert_eq!((world.spawns(), world.blamed), (vec![1, 2, 1], vec![]));
}

#[test]
fn a_rank_stuck_inside_a_collective_is_the_one_that_cannot_leave() {
    let mut world = World::serving(TensorParallel);
    let task = world.step(0).unwrap();
    for slot in 0..SLOTS {
        world.work(slot);
        world.afflict(slot, Condition::Stalled);
    }
    // The last to arrive went through, as only a simulated rank can.
    world.slots[2].events.clear();
    world.slots[2].process.as_mut().unwrap().progress.finished -= 1;
    world.run_until(|world| world.supervisor.phase() == Phase::Gathering);
    [0, 2].into_iter().for_each(|slot| world.afflict(slot, Condition::Sound));
    assert!(world.serves());
    assert_eq!((world.spawns(), world.blamed), (vec![1, 2, 1], vec![(task, Blame::Crash)]));
}

#[test]
fn a_rank_that_never_begins_to_rejoin_is_not_mistaken_for_its_peers() {
    let mut world = World::serving(TensorParallel);
    world.end(0, libc::SIGKILL);
    world.run_until(|world| world.supervisor.phase() == Phase::Inviting);
    world.afflict(2, Condition::Stalled);
    assert!(world.serves());
    assert_eq!(world.spawns(), [2, 1, 2]);
}

#[test]
fn a_crash_is_the_cause_even_if_a_peer_complains_first() {
    let mut world = World::serving(TensorParallel);
    let task = world.step(5).unwrap();
    world.fail(0, FailureKind::Collective);
    world.deliver(0);
    world.end(1, libc::SIGSEGV);
    assert!(world.serves());
    let verdict = "rank 1 (GPU-1) crashed with SIGSEGV in a prefill of 5 tokens; replacing it, \
                   restart 1 of 10";
    assert_eq!(world.said, [verdict]);
    assert_eq!(world.blamed, [(task, Blame::Crash)]);
}

#[test]
fn wrong_values_turn_peer_access_off_even_if_a_peer_complains_first() {
    let mut world = World::new(TensorParallel, 0);
    world.run_until(|world| world.supervisor.phase() == Phase::Joining);
    for (slot, kind) in [(0, FailureKind::Collective), (1, FailureKind::Corruption)] {
        world.fail(slot, kind);
        world.deliver(slot);
    }
    assert!(world.serves());
    assert!(world.said[0].contains("NCCL_P2P_DISABLE=1"), "{:?}", world.said);
}

#[test]
fn a_kill_for_lack_of_host_memory_is_explained_and_laid_at_the_task() {
    let mut world = World::serving(DeviceMap);
    let task = world.step(9).unwrap();
    let status = ExitStatusExt::from_raw(libc::SIGKILL);
    world.exit(1, Exit { status, out_of_memory: true, last_lines: Vec::new() });
    assert!(world.serves());
    let verdict = "rank 1 (GPU-1) was killed by the kernel for lack of host memory in a prefill";
    assert!(world.said[0].starts_with(verdict), "{:?}", world.said);
    assert_eq!(world.blamed, [(task, Blame::Crash)]);
}

#[test]
fn a_fault_on_every_rank_at_once_costs_one_restart() {
    let mut world = World::new(TensorParallel, 1);
    assert!(world.serves());
    let task = world.step(0).unwrap();
    (0..SLOTS).for_each(|slot| world.fail(slot, FailureKind::Fault));
    assert!(world.serves(), "{:?}", world.halt);
    assert_eq!((world.spawns(), world.blamed), (vec![2; SLOTS], vec![(task, Blame::Crash)]));
}

#[test]
fn an_answer_without_its_token_breaks_the_protocol() {
    let mut world = World::serving(DeviceMap);
    world.step(0);
    let empty = Report::Stepped { generation: 1, number: 1, sampled: Vec::new() };
    world.slots[2].events.push_back(HostEvent::Report(empty));
    assert!(world.serves());
    assert!(world.said[0].starts_with("rank 2 (GPU-2) broke the protocol"), "{:?}", world.said);
}

#[test]
fn a_rank_outside_the_plan_must_leave_in_time_too() {
    let mut world = World::serving(DeviceMap);
    world.afflict(2, Condition::Stalled);
    world.deploy(2);
    assert!(world.serves());
    assert!(world.slots[2].process.is_none());
    assert_eq!(world.supervisor.restarts(), 0);
}

#[test]
fn a_slow_load_is_no_hang_and_a_stalled_one_is() {
    let mut world = World::new(DeviceMap, 1);
    world.run_until(|world| world.supervisor.phase() == Phase::Loading);
    world.afflict(0, Condition::Busy);
    world.run_for(50 * STEP_TIMEOUT);
    assert!(world.said.is_empty(), "{:?}", world.said);
    world.afflict(0, Condition::Stalled);
    assert!(world.serves());
    assert!(world.said[0].contains("no progress for 4s while loading"), "{:?}", world.said);
}

#[test]
fn a_long_prefill_gets_longer() {
    let mut world = World::serving(TensorParallel);
    world.afflict(0, Condition::Stalled);
    world.step(8192);
    world.run_for(8 * STEP_TIMEOUT);
    assert!(world.said.is_empty(), "{:?}", world.said);
    world.run_for(2 * STEP_TIMEOUT);
    assert!(world.said[0].contains("18s in a prefill of 8192 tokens"), "{:?}", world.said);
}

#[test]
fn an_idle_group_needs_no_ticks_and_is_no_hang() {
    let mut world = World::serving(TensorParallel);
    assert!(!world.supervisor.is_waiting());
    world.pause(1000 * STEP_TIMEOUT);
    world.step(0);
    world.pause(STEP_TIMEOUT / 2);
    assert!(world.serves() && world.said.is_empty(), "{:?}", world.said);
}

#[test]
fn time_in_which_the_launcher_was_suspended_counts_against_nobody() {
    let mut world = World::serving(TensorParallel);
    world.step(0);
    world.pause(1000 * STEP_TIMEOUT);
    assert!(world.serves() && world.said.is_empty(), "{:?}", world.said);
}
