//! Beam searches give transformers' logits and results, bit for bit.

use std::time::Duration;

use crynux_launch::crynux::task::{LlmTask, StockLlm};
use crynux_launch::engine::TaskEvent;
use crynux_tests::{
    CpuGroup, Launch, Mode, Outcome, SMOLLM2, Tiny, chat_task, fetch, holds_within, run_tasks,
};
use serde_json::json;

fn long_search() -> String {
    let search = json!({"num_beams": 3, "do_sample": true, "max_new_tokens": 12});
    chat_task(SMOLLM2, "Describe a harbour.", search).to_string()
}

#[test]
fn tiny_models_equal_transformers_in_every_mode() {
    let expected = Tiny::made_by("beams").expected();

    for (ranks, mode) in [(1, Mode::DeviceMap), (2, Mode::DeviceMap), (2, Mode::TensorParallel)] {
        let cases = expected[mode.key()].as_array().unwrap();
        let tasks: Vec<_> = cases.iter().map(|case| case["task"].as_str().unwrap()).collect();
        for (case, actual) in cases.iter().zip(run_tasks(&tasks, ranks, mode).outcomes) {
            let expected = Outcome::new(case["result"].as_str().unwrap().into(), case);
            assert_eq!(actual, expected, "{} on {ranks} ranks, {mode:?}", case["task"]);
        }
    }
}

#[test]
fn a_search_streams_nothing_and_survives_a_killed_rank() {
    fetch(SMOLLM2);
    let timeout = Duration::from_secs(120);
    let group = CpuGroup::start(2, Mode::DeviceMap, timeout);
    let llm = StockLlm::new(group.open(SMOLLM2));
    let mut job = llm.prepare(&LlmTask::parse(&long_search()).unwrap()).unwrap().request.job;
    job.digest = true;
    let submit = || group.engine.submit(&llm.base.model, job.clone()).unwrap();

    // The first search also loads the model, so the second shows what one costs.
    submit().wait().unwrap();
    let victim = group.ranks()[1];
    let before = victim.cpu_time();
    let TaskEvent::Ended(quiet) = submit().next_event() else { panic!("a search was streamed") };
    let (quiet, after) = (quiet.unwrap(), victim.cpu_time());

    let task = submit();
    assert!(holds_within(timeout, Duration::from_millis(5), || victim.cpu_time()
        >= after + (after - before) / 2));
    victim.signal(libc::SIGKILL);
    let replayed = task.wait().unwrap();
    assert_eq!(replayed.status.restarts, 1);
    assert_eq!((replayed.rows, replayed.logits_sha256), (quiet.rows, quiet.logits_sha256));
}

#[test]
fn invariant_numerics_refuse_beams_by_name() {
    fetch(SMOLLM2);
    let launch = Launch::run_on_cpu(1).option("--numerics", "invariant").option("--task", "-");
    launch.stdin(long_search()).fails_with(&["Task execution error", "num_beams", "invariant"]);
}
