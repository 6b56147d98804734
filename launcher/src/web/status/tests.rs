//! Tests of the task statistics, the metrics and the probes' states.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::snapshot::State;
use super::task_stats::{LISTED_TASKS, MAX_TEXT_CHARS};
use super::{StatusTracker, metrics};
use crate::devices::{DeviceKind, DeviceOptions, Machine};
use crate::engine::MonitorError;
use crate::ranks::supervisor::GroupState;

fn tracker() -> StatusTracker {
    let devices = DeviceOptions { device: DeviceKind::Cpu, ..Default::default() };
    StatusTracker::new(
        &devices,
        &Default::default(),
        Some(&Machine::discover(&devices).unwrap()),
        Vec::new(),
    )
}

fn tasks(tracker: &StatusTracker) -> Value {
    json!(tracker.snapshot())["tasks"].take()
}

#[test]
fn every_task_is_counted_once() {
    let tracker = tracker();
    let [good, bad, left, _running] = [(); 4].map(|()| tracker.begin("m", "chat"));
    good.prompt_tokens(7);
    let first = Instant::now() + Duration::from_secs(3600);
    good.tokens_at(2, first);
    good.tokens_at(6, first + Duration::from_secs(2));
    good.succeed();
    bad.fail("no room");
    drop(left);
    tracker.refused(429);

    let recent = &tasks(&tracker)["recent"];
    let states = [0, 1, 2, 3].map(|index| recent[index]["state"].as_str().unwrap());
    assert_eq!(states, ["running", "cancelled", "failed", "succeeded"]);
    assert_eq!(recent[2]["error"], "no room");
    assert_eq!(recent[3]["tokens_per_s"], 3.0);

    let text = metrics::render(&tracker.snapshot());
    for sample in [
        r#"tasks_total{kind="chat",outcome="succeeded"} 1"#,
        r#"tasks_total{kind="chat",outcome="failed"} 1"#,
        r#"tasks_total{kind="chat",outcome="cancelled"} 1"#,
        "tasks_in_flight 1",
        r#"requests_refused_total{code="429"} 1"#,
        "prompt_tokens_total 7",
        "generated_tokens_total 8",
        r#"first_token_seconds_bucket{le="500"} 0"#,
        r#"first_token_seconds_bucket{le="+Inf"} 1"#,
        r#"task_duration_seconds_bucket{le="500"} 1"#,
        "task_duration_seconds_count 1",
        "restarts_total 0",
        "ready 0",
        concat!("build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"} 1"),
    ] {
        assert!(text.contains(&format!("\ncrynux_launch_{sample}\n")), "no {sample} in {text}");
    }
}

#[test]
fn an_outcome_is_exported_as_zero_before_it_first_happens() {
    let tracker = tracker();
    let _running = tracker.begin("m", "chat");
    let text = metrics::render(&tracker.snapshot());
    assert!(text.contains("# TYPE crynux_launch_tasks_total counter\n"), "{text}");
    assert!(text.contains("tasks_total{kind=\"chat\",outcome=\"failed\"} 0\n"), "{text}");
}

#[test]
fn recent_tasks_and_their_text_are_bounded() {
    let (tracker, long) = (tracker(), "é".repeat(10 * MAX_TEXT_CHARS));
    (0..1000).for_each(|_| tracker.begin(&long, "chat").fail(&long));
    let tasks = tasks(&tracker);
    assert_eq!(tasks["failed"], 1000);
    assert_eq!(tasks["recent"].as_array().unwrap().len(), LISTED_TASKS);
    for field in ["model", "error"] {
        assert_eq!(tasks["recent"][0][field], "é".repeat(MAX_TEXT_CHARS) + "…");
    }
}

#[test]
fn a_swap_stays_ready_and_a_drain_never_is() {
    use GroupState::*;
    for group in [Unused, Starting, Serving, Swapping, Vacant, Recovering, Halted] {
        let is_ready = [Serving, Swapping, Vacant].contains(&group);
        assert_eq!(State::of(Ok(group), false).is_ready(), is_ready, "{group:?}");
        assert!(!State::of(Ok(group), true).is_ready(), "{group:?}");
    }
    assert!(!State::of(Err(MonitorError::TimedOut), false).is_ready());
}

#[test]
fn label_values_are_escaped() {
    let tracker = tracker();
    tracker.begin("m", "a\"\\\nb").succeed();
    assert!(metrics::render(&tracker.snapshot()).contains(r#"{kind="a\"\\\nb",outcome="#));
}
