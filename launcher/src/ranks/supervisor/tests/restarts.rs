//! Which deaths count against the budget and the card.

use crynux_protocol::images::VisionInput;
use crynux_protocol::job::Job;
use crynux_protocol::plan::Mode::TensorParallel;
use crynux_protocol::step::{TaskId, Work};

use super::simulation::World;
use crate::ranks::supervisor::{Blame, Halt};

fn crash_under_a_task(world: &mut World) -> TaskId {
    let task = world.step(5).unwrap();
    world.end(1, libc::SIGABRT);
    assert!(world.serves(), "{:?}", world.halt);
    task
}

#[test]
fn deaths_under_tasks_that_never_finish_cost_no_restart_and_no_card() {
    let mut world = World::new(TensorParallel, 1);
    assert!(world.serves());
    for _ in 0..20 {
        let task = crash_under_a_task(&mut world);
        assert!(world.supervisor.task_dropped(task));
        assert!(!world.supervisor.task_dropped(task));
    }
    assert!(!world.supervisor.is_lost(1));
    assert!(world.said.iter().all(|said| said.ends_with("restart 1 of 1")), "{:?}", world.said);
}

#[test]
fn a_death_counts_once_its_task_has_finished_after_all() {
    let mut world = World::new(TensorParallel, 1);
    assert!(world.serves());
    for is_last in [false, true] {
        let task = crash_under_a_task(&mut world);
        assert_eq!(world.said.last().unwrap().ends_with("the task is at fault"), is_last);
        world.call(|supervisor, now| supervisor.task_finished(task, now));
        assert_eq!(matches!(world.halt, Some(Halt::RestartsSpent(_))), is_last);
    }
}

#[test]
fn a_budget_of_none_allows_no_restart_for_a_task_either() {
    let mut world = World::new(TensorParallel, 0);
    assert!(world.serves());
    world.step(5);
    world.end(1, libc::SIGABRT);
    assert!(!world.serves());
}

#[test]
fn pixels_on_their_way_are_suspected_beside_the_running_step() {
    let mut world = World::serving(TensorParallel);
    let running = world.step(0).unwrap();
    world.step(5);
    let images = VisionInput { pictures: Vec::new(), levels: Default::default(), positions: None };
    let job = Job { images: Some(images), ..Job::greedy(vec![0], 1) }.into();
    world.call(|supervisor, now| supervisor.step(Work::Admit { task: 99, job }, now));
    world.end(1, libc::SIGABRT);
    world.deliver(1);
    assert_eq!(world.blamed, [(running, Blame::Crash), (99, Blame::Crash)]);

    world.call(|supervisor, now| supervisor.task_finished(running, now));
    assert!(world.supervisor.task_dropped(99), "the restart was counted too early");
}
