//! Ranks, threads and batches change no bit. SmolLM2 has 9 heads on 3 KV heads, so most rank counts
//! split it unevenly. Its first layers serve here, and `golden` runs it whole.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crynux_tests::{Mode, Outcome, chat_task, json_file, run_tasks_in, shallow_smollm2};
use serde_json::json;
use tempfile::NamedTempFile;

use super::rig::invariant;

/// The prompt has 30 tokens and one more for each word. An odd seed samples.
fn task(seed: usize, words: usize, new_tokens: usize, rows: usize) -> NamedTempFile {
    let mut settings = json!({"max_new_tokens": new_tokens, "num_return_sequences": rows});
    if seed % 2 == 1 {
        for (key, value) in [("temperature", 1.5), ("top_p", 0.95), ("repetition_penalty", 1.2)] {
            settings[key] = value.into();
        }
        settings["do_sample"] = true.into();
    }
    let prompt = "Tell a long story about a".to_owned() + &" very".repeat(words - 8) + " old ship";
    let mut task = chat_task(shallow_smollm2(), &prompt, settings);
    (task["seed"], task["dtype"]) = (seed.into(), "bfloat16".into());
    json_file(&task)
}

/// Prompts on both sides of a page's end, and tasks that leave at different steps.
fn batch() -> Vec<NamedTempFile> {
    (0..16).map(|seed| task(seed, 8 + (22 + 15 * seed) % 32, 8 - seed % 4, 1)).collect()
}

static IN_A_FULL_BATCH: LazyLock<Vec<Outcome>> = LazyLock::new(|| {
    let outcomes = run_tasks_in(invariant(1, 1), &batch(), 1, Mode::DeviceMap).outcomes;
    let lengths: BTreeSet<_> = outcomes.iter().map(|outcome| outcome.prompt_tokens).collect();
    assert!(lengths.len() == 16 && lengths.last() > Some(&64), "{lengths:?}");
    assert!(outcomes.iter().all(|outcome| outcome.completion_tokens >= 5), "{outcomes:?}");
    outcomes
});

/// One greedy task and one sampled.
fn assert_same_pair(ranks: usize, threads: usize, mode: Mode) {
    let run = run_tasks_in(invariant(ranks, threads), &batch()[..2], ranks, mode);
    assert_eq!(run.outcomes, IN_A_FULL_BATCH[..2], "{ranks} ranks of {threads} threads, {mode:?}");
}

#[test]
fn any_number_of_tensor_parallel_ranks_gives_one_digest() {
    for ranks in [2, 3, 4, 5, 8] {
        assert_same_pair(ranks, 1, Mode::TensorParallel);
    }
}

#[test]
fn any_number_of_stages_gives_one_digest() {
    for ranks in [2, 3, 4, 5, 8] {
        assert_same_pair(ranks, 1, Mode::DeviceMap);
    }
}

#[test]
fn any_number_of_threads_gives_one_digest() {
    assert_same_pair(1, 2, Mode::DeviceMap);
    assert_same_pair(2, 2, Mode::TensorParallel);
}

#[test]
fn a_task_alone_equals_itself_in_a_full_batch() {
    let batch = batch();
    for index in [0, 1, 15] {
        let alone = run_tasks_in(invariant(1, 1), &[&batch[index]], 1, Mode::DeviceMap);
        assert_eq!(alone.outcomes[0], IN_A_FULL_BATCH[index], "task {index}");
    }
}

#[test]
fn a_full_batch_is_the_same_when_it_is_split() {
    for mode in [Mode::TensorParallel, Mode::DeviceMap] {
        let split = run_tasks_in(invariant(2, 1), &batch(), 2, mode);
        assert_eq!(split.outcomes, *IN_A_FULL_BATCH, "{mode:?}");
    }
}

#[test]
fn tasks_that_wait_and_are_replayed_keep_their_bytes() {
    // A context of 128 gives 32 pages. Each task starts in 10, and soon needs 20.
    let tasks = [1, 3, 5, 7].map(|seed| task(seed, 31, 7, 10));
    let unlimited = run_tasks_in(invariant(1, 1), &tasks, 1, Mode::DeviceMap);
    for ranks in [1, 2] {
        let launch = invariant(ranks, 1).args(["--context", "128", "--log", "debug"]);
        let preempted = run_tasks_in(launch, &tasks, ranks, Mode::DeviceMap);
        assert!(preempted.log.contains("it will resume"), "{}", preempted.log);
        assert_eq!(preempted.outcomes, unlimited.outcomes, "{ranks} ranks");
    }
}
