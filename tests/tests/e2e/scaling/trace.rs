use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Mode, Served, Tiny, run_tasks_in};
use serde_json::{Value, json};

use crate::stand_ins::wait_until;

/// The slices on one rank's track.
pub fn slices(trace: &Path, rank: usize) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&fs::read(trace).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let Some(track) = events.iter().find(|it| it["args"]["name"] == format!("rank {rank}")) else {
        return Vec::new();
    };
    events.iter().filter(|it| it["ph"] == "X" && it["pid"] == track["pid"]).cloned().collect()
}

/// In nanoseconds.
fn bounds(slice: &Value) -> [i64; 2] {
    let [start, length] =
        ["ts", "dur"].map(|key| (slice[key].as_f64().unwrap() * 1e3).round() as i64);
    [start, start + length]
}

#[test]
fn a_trace_has_each_ranks_steps_and_exchanges_and_changes_no_result() {
    let modes = [(Mode::TensorParallel, ["all-reduce"; 2]), (Mode::DeviceMap, ["send", "receive"])];
    for (mode, exchanges) in modes {
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path().join("trace.json");
        let (tasks, expected) = Tiny::get().cases("llama", mode);
        let launch = Launch::run_on_cpu(2).option("--trace", &trace);
        assert_eq!(run_tasks_in(launch, &tasks[..2], 2, mode).outcomes, expected[..2]);

        for (rank, exchange) in exchanges.into_iter().enumerate() {
            let slices = slices(&trace, rank);
            let count = |name: &str| slices.iter().filter(|it| it["name"] == name).count();
            assert_eq!(count("prefill"), 2);
            assert!(count("decode") > 0 && count(exchange) > 0, "{slices:?}");
            // Perfetto drops slices that overlap without nesting.
            let mut step = [0, 0];
            for slice in &slices {
                let [start, end] = bounds(slice);
                if slice["cat"] == "step" {
                    assert!(step[1] <= start, "{slice} begins within {step:?}");
                    step = [start, end];
                }
                assert!(step[0] <= start && end <= step[1], "{slice} is outside {step:?}");
            }
        }
    }
}

#[test]
fn a_server_that_is_killed_leaves_a_whole_trace() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let launch = Launch::new("serve").on_cpu(2).option("--model", Tiny::get().model("llama"));
    let served = Served::start(launch.option("--trace", &trace));
    let request = json!({"prompt": "Hello", "max_tokens": 4, "ignore_eos": true});
    assert_eq!(served.post("/v1/completions", &request).status, 200);
    wait_until(|| {
        let text = fs::read_to_string(&trace).unwrap();
        text.contains("rank 0") && text.contains("rank 1")
    });
    drop(served);
    assert!((0..2).all(|rank| slices(&trace, rank).iter().any(|it| it["name"] == "prefill")));
}

#[test]
fn a_trace_that_cannot_be_written_is_refused() {
    let launch = Launch::run_on_cpu(1).option("--model", Tiny::get().model("llama"));
    let launch = launch.option("--prompt", "Hello").option("--trace", "/no/such/trace.json");
    launch.fails_with(&["cannot write in /no/such"]);
}
