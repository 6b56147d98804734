//! Every tiny model in every dtype: greedy and sampled, one row and three, with its token rules.

use std::path::PathBuf;

use crynux_tests::{Mode, Tiny, run_tasks_in};

use super::rig::invariant;

/// A model's tasks come together, and those of one dtype are decoded as a batch.
fn tasks_of(tiny: &Tiny) -> Vec<PathBuf> {
    let tasks = tiny.cases_without(&[], Mode::DeviceMap).0.into_iter();
    // These numerics refuse a beam search.
    tasks.filter(|task| !task.to_string_lossy().ends_with("-beams.json")).collect()
}

fn bfloat16_tasks_of(tiny: &Tiny) -> Vec<PathBuf> {
    let tasks = tasks_of(tiny).into_iter();
    tasks.filter(|task| task.to_string_lossy().contains("bfloat16-")).collect()
}

fn assert_splits_equal_one_rank(tasks: Vec<PathBuf>, rank_counts: &[usize]) {
    let whole = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap);
    for &ranks in rank_counts {
        for mode in [Mode::TensorParallel, Mode::DeviceMap] {
            let split = run_tasks_in(invariant(ranks, 1), &tasks, ranks, mode);
            assert_eq!(split.report["fingerprint"], whole.report["fingerprint"]);
            let outcomes = split.outcomes.iter().zip(&whole.outcomes);
            for (task, (split, whole)) in tasks.iter().zip(outcomes) {
                assert_eq!(split, whole, "{}, {ranks} ranks, {mode:?}", task.display());
            }
        }
    }
}

#[test]
fn three_ranks_equal_one_in_both_modes() {
    assert_splits_equal_one_rank(tasks_of(Tiny::get()), &[3]);
}

#[test]
fn modern_families_are_the_same_on_two_and_three_ranks() {
    assert_splits_equal_one_rank(tasks_of(Tiny::modern()), &[2, 3]);
}

#[test]
fn recent_families_are_the_same_on_two_and_three_ranks() {
    assert_splits_equal_one_rank(bfloat16_tasks_of(Tiny::recent()), &[2, 3]);
}

#[test]
fn modern_families_are_the_same_alone_on_two_threads() {
    let tasks = bfloat16_tasks_of(Tiny::modern());
    let batched = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap).outcomes;
    // Neighbours with different models cannot share a batch.
    let mut order = Vec::from_iter(0..tasks.len());
    order.sort_by_key(|&index| tasks[index].file_name());
    let mixed = Vec::from_iter(order.iter().map(|&index| &tasks[index]));
    let alone = run_tasks_in(invariant(1, 2), &mixed, 1, Mode::DeviceMap).outcomes;
    for (alone, index) in alone.iter().zip(order) {
        assert_eq!(*alone, batched[index], "{}", tasks[index].display());
    }
}

/// Rounding is too small in float32 to turn these choices, so a difference is a wrong rule.
#[test]
fn greedy_float32_answers_are_those_of_transformers() {
    let cases = [Tiny::get(), Tiny::modern(), Tiny::recent()].into_iter().flat_map(|tiny| {
        let (tasks, outcomes) = tiny.cases_without(&[], Mode::DeviceMap);
        tasks.into_iter().zip(outcomes)
    });
    let (tasks, expected): (Vec<_>, Vec<_>) =
        cases.filter(|(task, _)| task.to_string_lossy().contains("float32-greedy")).unzip();
    let actual = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap).outcomes;
    for (task, (actual, expected)) in tasks.iter().zip(actual.iter().zip(&expected)) {
        assert_eq!(actual.result, expected.result, "{}", task.display());
    }
}
