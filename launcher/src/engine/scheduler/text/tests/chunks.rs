//! Prompts in chunks between decode steps, and replays of many positions a step.

use super::*;
use crate::engine::Request;

fn turn_until(harness: &mut Harness, is_done: impl Fn(&Harness) -> bool) {
    while !is_done(harness) {
        assert!(harness.turn());
    }
}

#[test]
fn a_stream_gets_a_token_after_every_chunk_of_a_long_prompt() {
    let mut harness = Harness::new(paged(DENSE, 1));
    harness.scheduler.submit(0, long_job(0, 1, 5, 100));
    harness.scheduler.submit(1, long_job(1, 1, 20 * CHUNK, 1));
    harness.finish();
    let tasks = Vec::from_iter(harness.spans().map(|span| span.task));
    assert!(tasks.iter().filter(|&&task| task == 1).count() >= 20);
    assert!(tasks.windows(2).all(|pair| pair != [1, 1]), "{tasks:?}");
}

#[test]
fn a_short_prompt_passes_a_long_one_which_is_not_starved() {
    let mut harness = Harness::new(paged(DENSE, 1));
    harness.scheduler.submit(0, long_job(0, 1, 20 * CHUNK, 1));
    (1..60).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 5, 1)));
    harness.finish();
    let tasks = Vec::from_iter(harness.spans().map(|span| span.task));
    assert_eq!(tasks[..4], [0, 1, 0, 2]);
    assert_eq!(tasks.iter().rposition(|&task| task == 0), Some(38));
}

#[test]
fn every_stage_has_a_chunk_of_one_prompt_and_a_cancel_stops_the_next() {
    let mut harness = Harness::new(paged(DENSE, 3));
    harness.scheduler.submit(0, long_job(0, 1, 20 * CHUNK, 1));
    turn_until(&mut harness, |it| it.spans().count() == 1);
    assert_eq!(harness.sent.len(), 2);
    harness.scheduler.cancel(0);
    harness.finish();
    assert_eq!(harness.spans().count(), 3);
}

#[test]
fn a_replay_takes_a_whole_batch_of_positions_a_step() {
    for (stages, rows) in [(1, 1), (3, 1), (1, 4)] {
        let mut harness = Harness::new(paged(HYBRID, stages));
        harness.scheduler.submit(0, long_job(0, rows, 5, 250));
        turn_until(&mut harness, |it| it.streamed(0).len() == 201);
        harness.interrupt();
        harness.finish();
        let replays = harness.spans().filter(|span| span.kind == SpanKind::Replay);
        let lengths = Vec::from_iter(replays.map(|span| span.positions.len()));
        assert_eq!((lengths.iter().sum(), lengths.len()), (200, (200 * rows).div_ceil(BATCH_ROWS)));
        assert_eq!(harness.streamed(0).len(), 250);
    }
}

#[test]
fn the_most_tasks_run_at_once_in_full_batches() {
    let mut harness = Harness::new(paged(DENSE, 1));
    (0..200).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 5, 50)));
    turn_until(&mut harness, |it| !it.streamed(MAX_RUNNING_TASKS as TaskId - 1).is_empty());
    (0..10).for_each(|_| assert!(harness.turn()));
    assert_eq!(harness.ranks.tasks.len(), MAX_RUNNING_TASKS);
    assert_eq!(harness.batches().last_chunk(), Some(&[BATCH_ROWS; 8]));
}

#[test]
fn a_benchmarks_tasks_start_to_decode_together() {
    let mut harness = Harness::new(paged(DENSE, 1));
    for id in 0..5 {
        let request = Request { stalls_streams: true, ..long_job(id, 1, 3 * CHUNK, 4).into() };
        harness.scheduler.add_task(TaskState::Text(TextTaskState::new(id, request).into()));
    }
    harness.finish();
    assert_eq!(harness.batches(), [5; 3]);
}
