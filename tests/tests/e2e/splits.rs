//! A real model's answer depends neither on how it is split nor on what runs beside it.

use std::collections::BTreeSet;

use crynux_tests::{Mode, Run, SMOLLM2, chat_task, fetch, json_file, run_tasks, shallow_smollm2};
use serde_json::json;

fn run_greedy(model: &str, ranks: usize, mode: Mode) -> Run {
    let task = chat_task(model, "Why is the sea salty?", json!({"max_new_tokens": 16}));
    run_tasks(&[json_file(&task)], ranks, mode)
}

fn of_each_rank(run: &Run, key: &str) -> Vec<u64> {
    let ranks = run.report["ranks"].as_array().unwrap();
    ranks.iter().map(|rank| rank[key].as_u64().unwrap()).collect()
}

#[test]
fn device_maps_give_the_same_logits() {
    let whole = run_greedy(shallow_smollm2(), 1, Mode::DeviceMap);
    let model_bytes = of_each_rank(&whole, "weight_bytes")[0];
    for ranks in [2, 3] {
        let split = run_greedy(shallow_smollm2(), ranks, Mode::DeviceMap);
        assert_eq!(split.outcomes, whole.outcomes, "{ranks} stages");
        let stages = of_each_rank(&split, "weight_bytes");
        assert_eq!(stages.len(), ranks);
        assert!(stages.iter().all(|bytes| (1..model_bytes).contains(bytes)), "{stages:?}");
    }
}

#[test]
fn three_tensor_parallel_ranks_share_the_model_and_say_the_same() {
    fetch(SMOLLM2);
    let whole = run_greedy(SMOLLM2, 1, Mode::DeviceMap);
    let split = run_greedy(SMOLLM2, 3, Mode::TensorParallel);
    assert_eq!(split.outcomes[0].result, whole.outcomes[0].result);

    let model_bytes = of_each_rank(&whole, "weight_bytes")[0];
    let shards = of_each_rank(&split, "weight_bytes");
    assert!(shards.iter().all(|&bytes| bytes <= model_bytes / 2), "{shards:?} of {model_bytes}");
    assert!(shards.iter().sum::<u64>() >= model_bytes, "{shards:?} of {model_bytes}");
    assert_eq!(of_each_rank(&split, "rank"), [0, 1, 2]);
    assert_eq!(BTreeSet::from_iter(of_each_rank(&split, "pid")).len(), 3);
}

#[test]
fn interleaved_sampled_tasks_equal_their_solo_runs() {
    // The first two differ in their seed alone.
    let tasks = [
        (1, "Describe a harbour.", 12, 1),
        (2, "Describe a harbour.", 12, 1),
        (3, "Invent a proverb about rain and explain it.", 7, 2),
        (4, "Name a bird.", 16, 1),
    ]
    .map(|(seed, prompt, tokens, rows)| {
        let sampling = json!({
            "do_sample": true,
            "temperature": 1.5,
            "max_new_tokens": tokens,
            "num_return_sequences": rows,
        });
        let mut task = chat_task(shallow_smollm2(), prompt, sampling);
        task["seed"] = seed.into();
        json_file(&task)
    });

    let solo: Vec<_> =
        tasks.iter().flat_map(|task| run_tasks(&[task], 1, Mode::DeviceMap).outcomes).collect();
    assert_ne!(solo[0].text(), solo[1].text(), "the seed must matter");
    for ranks in [1, 2] {
        assert_eq!(run_tasks(&tasks, ranks, Mode::DeviceMap).outcomes, solo, "{ranks} ranks");
    }
}
