//! Which rank is named for a fault and in what words, and what does not count as a fault.

use std::os::unix::process::ExitStatusExt;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::Report;
use crynux_protocol::plan::Mode::{DeviceMap, TensorParallel};

use super::process::Condition;
use super::simulation::{SLOTS, STEP_TIMEOUT, Simulation};
use crate::ranks::host::HostEvent;
use crate::ranks::supervisor::{Phase, TaskFault};
use crate::util::process::Exit;

#[test]
fn the_rank_that_never_reached_a_collective_is_named() {
    let mut sim = Simulation::serving(TensorParallel);
    sim.set_condition(2, Condition::Stalled);
    let task = sim.step(0).unwrap();
    assert!(sim.serves());
    let expected = "rank 2 (GPU-2) is stuck and never reached collective 3 (all-reduce of 4096 \
                   bytes), where rank 0 waits (it last finished collective 2 (all-reduce of 4096 \
                   bytes); no progress for 2s while decoding); replacing it, restart 1 of 10";
    assert_eq!(sim.warnings, [expected]);
    assert_eq!(sim.task_faults, [(task, TaskFault::Crash)]);
}

#[test]
fn a_stopped_stage_is_named_with_the_stage_that_waits_for_it() {
    let mut sim = Simulation::serving(DeviceMap);
    sim.set_condition(1, Condition::Stopped);
    assert!(sim.serves());
    let expected = "rank 1 (GPU-1) is stopped by a signal and keeps rank 2 waiting in collective 3";
    assert!(sim.warnings[0].starts_with(expected), "{:?}", sim.warnings);
    assert_eq!((sim.spawns(), sim.task_faults), (vec![1, 2, 1], vec![]));
}

#[test]
fn a_rank_stuck_inside_a_collective_is_the_one_that_cannot_leave() {
    let mut sim = Simulation::serving(TensorParallel);
    let task = sim.step(0).unwrap();
    for slot in 0..SLOTS {
        sim.work(slot);
        sim.set_condition(slot, Condition::Stalled);
    }
    // The last to arrive went through, as only a simulated rank can.
    sim.slots[2].events.clear();
    sim.slots[2].process.as_mut().unwrap().progress.finished -= 1;
    sim.run_until(|sim| sim.supervisor.phase() == Phase::WaitingForRanks);
    [0, 2].into_iter().for_each(|slot| sim.set_condition(slot, Condition::Healthy));
    assert!(sim.serves());
    assert_eq!((sim.spawns(), sim.task_faults), (vec![1, 2, 1], vec![(task, TaskFault::Crash)]));
}

#[test]
fn a_rank_that_never_begins_to_rejoin_is_not_mistaken_for_its_peers() {
    let mut sim = Simulation::serving(TensorParallel);
    sim.end(0, libc::SIGKILL);
    sim.run_until(|sim| sim.supervisor.phase() == Phase::CreatingId);
    sim.set_condition(2, Condition::Stalled);
    assert!(sim.serves());
    assert_eq!(sim.spawns(), [2, 1, 2]);
}

#[test]
fn a_crash_is_the_cause_even_if_a_peer_complains_first() {
    let mut sim = Simulation::serving(TensorParallel);
    let task = sim.step(5).unwrap();
    sim.fail(0, FailureKind::Collective);
    sim.deliver(0);
    sim.end(1, libc::SIGSEGV);
    assert!(sim.serves());
    let expected = "rank 1 (GPU-1) crashed with SIGSEGV in a prefill of 5 tokens; replacing it, \
                   restart 1 of 10";
    assert_eq!(sim.warnings, [expected]);
    assert_eq!(sim.task_faults, [(task, TaskFault::Crash)]);
}

#[test]
fn wrong_values_turn_peer_access_off_even_if_a_peer_complains_first() {
    let mut sim = Simulation::new(TensorParallel, 0);
    sim.run_until(|sim| sim.supervisor.phase() == Phase::Joining);
    for (slot, kind) in [(0, FailureKind::Collective), (1, FailureKind::Corruption)] {
        sim.fail(slot, kind);
        sim.deliver(slot);
    }
    assert!(sim.serves());
    assert!(sim.warnings[0].contains("NCCL_P2P_DISABLE=1"), "{:?}", sim.warnings);
}

#[test]
fn a_kill_for_lack_of_host_memory_is_explained_and_attributed_to_the_task() {
    let mut sim = Simulation::serving(DeviceMap);
    let task = sim.step(9).unwrap();
    let status = ExitStatusExt::from_raw(libc::SIGKILL);
    sim.exit(1, Exit { status, out_of_memory: true, last_lines: Vec::new() });
    assert!(sim.serves());
    let expected = "rank 1 (GPU-1) was killed by the kernel for lack of host memory in a prefill";
    assert!(sim.warnings[0].starts_with(expected), "{:?}", sim.warnings);
    assert_eq!(sim.task_faults, [(task, TaskFault::Crash)]);
}

#[test]
fn a_fault_on_every_rank_at_once_costs_one_restart() {
    let mut sim = Simulation::new(TensorParallel, 1);
    assert!(sim.serves());
    let task = sim.step(0).unwrap();
    (0..SLOTS).for_each(|slot| sim.fail(slot, FailureKind::Fault));
    assert!(sim.serves(), "{:?}", sim.halt);
    assert_eq!((sim.spawns(), sim.task_faults), (vec![2; SLOTS], vec![(task, TaskFault::Crash)]));
}

#[test]
fn a_step_report_without_its_token_breaks_the_protocol() {
    let mut sim = Simulation::serving(DeviceMap);
    sim.step(0);
    let empty = Report::Stepped { generation: 1, number: 1, sampled: Vec::new() };
    sim.slots[2].events.push_back(HostEvent::Report(empty));
    assert!(sim.serves());
    assert!(sim.warnings[0].starts_with("rank 2 (GPU-2) broke the protocol"), "{:?}", sim.warnings);
}

#[test]
fn a_rank_outside_the_plan_must_leave_in_time_too() {
    let mut sim = Simulation::serving(DeviceMap);
    sim.set_condition(2, Condition::Stalled);
    sim.deploy(2);
    assert!(sim.serves());
    assert!(sim.slots[2].process.is_none());
    assert_eq!(sim.supervisor.restarts(), 0);
}

#[test]
fn a_slow_load_is_no_hang_and_a_stalled_one_is() {
    let mut sim = Simulation::new(DeviceMap, 1);
    sim.run_until(|sim| sim.supervisor.phase() == Phase::Loading);
    sim.set_condition(0, Condition::Busy);
    sim.run_for(50 * STEP_TIMEOUT);
    assert!(sim.warnings.is_empty(), "{:?}", sim.warnings);
    sim.set_condition(0, Condition::Stalled);
    assert!(sim.serves());
    assert!(sim.warnings[0].contains("no progress for 4s while loading"), "{:?}", sim.warnings);
}

#[test]
fn a_long_prefill_gets_a_longer_timeout() {
    let mut sim = Simulation::serving(TensorParallel);
    sim.set_condition(0, Condition::Stalled);
    sim.step(8192);
    sim.run_for(8 * STEP_TIMEOUT);
    assert!(sim.warnings.is_empty(), "{:?}", sim.warnings);
    sim.run_for(2 * STEP_TIMEOUT);
    assert!(sim.warnings[0].contains("18s in a prefill of 8192 tokens"), "{:?}", sim.warnings);
}

#[test]
fn an_idle_group_needs_no_ticks_and_is_no_hang() {
    let mut sim = Simulation::serving(TensorParallel);
    assert!(!sim.supervisor.is_waiting());
    sim.pause(1000 * STEP_TIMEOUT);
    sim.step(0);
    sim.pause(STEP_TIMEOUT / 2);
    assert!(sim.serves() && sim.warnings.is_empty(), "{:?}", sim.warnings);
}

#[test]
fn time_in_which_the_launcher_was_suspended_counts_against_nobody() {
    let mut sim = Simulation::serving(TensorParallel);
    sim.step(0);
    sim.pause(1000 * STEP_TIMEOUT);
    assert!(sim.serves() && sim.warnings.is_empty(), "{:?}", sim.warnings);
}
