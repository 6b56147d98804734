//! Every tiny model in every dtype: greedy and sampled, one row and three, with its token rules.

use crynux_tests::{Mode, Tiny, run_tasks_in};

use super::rig::invariant;

#[test]
fn three_ranks_equal_one_in_both_modes() {
    let tiny = Tiny::get();
    let cases = tiny.names().map(|name| tiny.cases(name, Mode::DeviceMap).0);
    let tasks: Vec<_> = cases.flatten().collect();
    let whole = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap);
    for mode in [Mode::TensorParallel, Mode::DeviceMap] {
        let split = run_tasks_in(invariant(3, 1), &tasks, 3, mode);
        assert_eq!(split.report["fingerprint"], whole.report["fingerprint"]);
        for (task, (split, whole)) in tasks.iter().zip(split.outcomes.iter().zip(&whole.outcomes)) {
            assert_eq!(split, whole, "{}, {mode:?}", task.display());
        }
    }
}

/// Rounding is too small in float32 to turn these choices, so a difference is a wrong rule.
#[test]
fn greedy_float32_answers_are_those_of_transformers() {
    let tiny = Tiny::get();
    let cases = tiny.names().flat_map(|name| {
        let (tasks, outcomes) = tiny.cases(name, Mode::DeviceMap);
        tasks.into_iter().zip(outcomes)
    });
    let (tasks, expected): (Vec<_>, Vec<_>) =
        cases.filter(|(task, _)| task.to_string_lossy().contains("float32-greedy")).unzip();
    let actual = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap).outcomes;
    for (task, (actual, expected)) in tasks.iter().zip(actual.iter().zip(&expected)) {
        assert_eq!(actual.result, expected.result, "{}", task.display());
    }
}
