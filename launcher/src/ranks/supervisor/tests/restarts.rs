//! Which deaths count against the budget and the card.

use crynux_protocol::images::VisionInput;
use crynux_protocol::job::Job;
use crynux_protocol::plan::Mode::TensorParallel;
use crynux_protocol::step::{TaskId, Work};

use super::simulation::Simulation;
use crate::ranks::supervisor::{HaltReason, TaskFault};

fn crash_under_a_task(sim: &mut Simulation) -> TaskId {
    let task = sim.step(5).unwrap();
    sim.end(1, libc::SIGABRT);
    assert!(sim.serves(), "{:?}", sim.halt);
    task
}

#[test]
fn deaths_under_tasks_that_never_finish_cost_no_restart_and_no_card() {
    let mut sim = Simulation::new(TensorParallel, 1);
    assert!(sim.serves());
    for _ in 0..20 {
        let task = crash_under_a_task(&mut sim);
        assert!(sim.supervisor.task_dropped(task));
        assert!(!sim.supervisor.task_dropped(task));
    }
    assert!(!sim.supervisor.is_lost(1));
    assert!(sim.warnings.iter().all(|text| text.ends_with("restart 1 of 1")), "{:?}", sim.warnings);
}

#[test]
fn a_death_counts_once_its_task_has_finished_after_all() {
    let mut sim = Simulation::new(TensorParallel, 1);
    assert!(sim.serves());
    for is_last in [false, true] {
        let task = crash_under_a_task(&mut sim);
        assert_eq!(sim.warnings.last().unwrap().ends_with("the task is at fault"), is_last);
        sim.call(|supervisor, now| supervisor.task_finished(task, now));
        assert_eq!(matches!(sim.halt, Some(HaltReason::RestartsSpent(_))), is_last);
    }
}

#[test]
fn a_budget_of_zero_allows_no_restart_for_a_task_either() {
    let mut sim = Simulation::new(TensorParallel, 0);
    assert!(sim.serves());
    sim.step(5);
    sim.end(1, libc::SIGABRT);
    assert!(!sim.serves());
}

#[test]
fn a_queued_prefill_with_images_is_suspected_beside_the_running_step() {
    let mut sim = Simulation::serving(TensorParallel);
    let running = sim.step(0).unwrap();
    sim.step(5);
    let images = VisionInput { pictures: Vec::new(), levels: Default::default(), positions: None };
    let job = Job { images: Some(images), ..Job::greedy(vec![0], 1) }.into();
    sim.call(|supervisor, now| supervisor.step(Work::Prefill { task: 99, job }, now));
    sim.end(1, libc::SIGABRT);
    sim.deliver(1);
    assert_eq!(sim.task_faults, [(running, TaskFault::Crash), (99, TaskFault::Crash)]);

    sim.call(|supervisor, now| supervisor.task_finished(running, now));
    assert!(sim.supervisor.task_dropped(99), "the restart was counted too early");
}
