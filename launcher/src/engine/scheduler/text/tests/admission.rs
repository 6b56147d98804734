//! What a prefill waits for besides the KV cache: state memory, decoded pictures and a self-test.

use std::sync::Arc;

use crynux_protocol::images::{Picture, VisionInput};

use super::super::pictures::MAX_HELD_PIXELS;
use super::*;
use crate::engine::Request;
use crate::engine::image_decoding::Pictures;

#[test]
fn rows_stay_within_the_plan_and_a_larger_task_runs_alone() {
    for limits in [contiguous(1 << 20, 1), paged(DENSE, 1)] {
        let mut harness = Harness::new(limits);
        harness.scheduler.limits.row_capacity = Some(16);
        for (id, rows) in (0..).zip([16, 16, 8, 7, 1, 1, 20, 1]) {
            harness.scheduler.submit(id, long_job(id, rows, 5, 9));
        }
        let mut most_tasks = 0;
        while harness.turn() {
            let rows: usize = harness.ranks.tasks.values().map(|task| task.job.rows).sum();
            assert!(rows <= 16 || harness.ranks.tasks.len() == 1, "{rows} rows");
            most_tasks = most_tasks.max(harness.ranks.tasks.len());
        }
        assert_eq!(most_tasks, 3);
        assert!((0..8).all(|id| matches!(harness.last_update(id), TaskUpdate::Done { .. })));
    }
}

/// The picture's one byte is the task's id, whatever size the picture claims.
fn submit_with_picture(harness: &mut Harness, id: TaskId, pixels: usize) {
    let pictures = vec![Picture::size_only(1, pixels)];
    let images = VisionInput { pictures, levels: Default::default(), positions: None };
    let job = Job { images: Some(images), ..long_job(id, 1, 5, 6) };
    let source = move || Ok(vec![Picture { height: 1, width: pixels, rgb: vec![id as u8] }]);
    let request = Request { pictures: Some(Arc::new(source)), ..job.into() };
    harness.scheduler.add_task(TaskState::Text(TextTaskState::new(id, request).into()));
}

/// Returns the tasks whose pictures were asked for.
fn decode_due_pictures(harness: &mut Harness) -> Vec<TaskId> {
    let due = Vec::from_iter(std::iter::from_fn(|| harness.scheduler.next_pictures_to_decode()));
    for (id, source) in &due {
        harness.scheduler.on_pictures_decoded(*id, &mut Some(source().map(Pictures::from)));
    }
    due.into_iter().map(|(id, _)| id).collect()
}

#[test]
fn pictures_are_decoded_before_their_prefill_and_again_for_a_replay() {
    for (pixels, prefetched) in [(2 * MAX_HELD_PIXELS, 1), (MAX_HELD_PIXELS / 3, 3)] {
        let mut harness = Harness::new(contiguous(1 << 20, 2));
        (0..8).for_each(|id| submit_with_picture(&mut harness, id, pixels));
        assert!(!harness.turn(), "a task was admitted without its pixels");
        assert_eq!(decode_due_pictures(&mut harness), Vec::from_iter(0..prefetched));

        for turn in 0..200 {
            harness.turn();
            if turn == 4 {
                harness.interrupt();
            }
            decode_due_pictures(&mut harness);
            let is_decoded = |task: &&TextTaskState| task.has_decoded_pictures();
            let waiting = harness.scheduler.waiting.iter().filter(is_decoded).count();
            let sent =
                harness.sent.iter().filter(|work| matches!(work, Work::Prefill { .. })).count();
            // After a fault the first in line is decoded beside those that were ahead.
            assert!(
                waiting + sent <= prefetched as usize + 1,
                "{waiting} wait and {sent} are sent"
            );
        }
        assert!(harness.scheduler.is_idle());
        assert_eq!(harness.admissions(0), 2);
        for work in &harness.executed {
            if let Work::Prefill { task, job } = work {
                assert_eq!(job.images.as_ref().unwrap().pictures[0].rgb, [*task as u8]);
            }
        }
    }
}

#[test]
fn ranks_hold_the_pixels_of_few_prompts_and_text_passes_those_that_wait() {
    let mut harness = Harness::new(paged(DENSE, 1));
    for id in 0..3 {
        let pictures = vec![Picture::size_only(1, MAX_HELD_PIXELS)];
        let images =
            (id < 2).then(|| VisionInput { pictures, levels: Default::default(), positions: None });
        harness.scheduler.submit(id, Job { images, ..long_job(id, 1, 5 * CHUNK, 20) });
    }
    (0..4).for_each(|_| assert!(harness.turn()));
    assert!(harness.ranks.tasks.keys().eq(&[0, 2]));
    harness.finish();
}

#[test]
fn a_cancelled_tasks_pixels_count_until_their_decoding_ends() {
    let mut harness = Harness::new(paged(DENSE, 1));
    (0..2).for_each(|id| submit_with_picture(&mut harness, id, MAX_HELD_PIXELS));
    let (id, source) = harness.scheduler.next_pictures_to_decode().unwrap();
    harness.scheduler.cancel(id);
    assert!(decode_due_pictures(&mut harness).is_empty());
    harness.scheduler.on_pictures_decoded(id, &mut Some(source().map(Pictures::from)));
    assert_eq!(decode_due_pictures(&mut harness), [1]);
}

#[test]
fn pictures_that_cannot_be_decoded_fail_their_task_alone() {
    let mut harness = Harness::new(paged(DENSE, 1));
    submit_with_picture(&mut harness, 0, 1);
    harness.scheduler.submit(1, job(1, 1, 4));
    let (id, _) = harness.scheduler.next_pictures_to_decode().unwrap();
    harness.scheduler.on_pictures_decoded(id, &mut Some(Err("why".into())));
    harness.finish();
    assert_eq!(
        harness.last_update(0),
        &TaskUpdate::Failed(EngineError::ImageDecoding("why".into()))
    );
    assert!(matches!(harness.last_update(1), TaskUpdate::Done { .. }));
}

#[test]
fn a_self_test_runs_alone_until_it_passes_and_stays_with_its_group() {
    let mut harness = Harness::new(paged(DENSE, 1));
    harness.scheduler.submit(0, job(1, 1, 4));
    harness.scheduler.queue_self_test();
    for _ in 0..4 {
        (0..3).for_each(|_| assert!(harness.turn()));
        assert!(harness.ranks.tasks.keys().eq(&[SELF_TEST]));
        harness.scheduler.on_task_fault(&[SELF_TEST], TaskFault::Crash, "why");
        harness.interrupt();
    }
    harness.finish();
    assert!(
        [SELF_TEST, 0].iter().all(|&id| matches!(harness.last_update(id), TaskUpdate::Done { .. }))
    );

    harness.scheduler.queue_self_test();
    assert!(harness.scheduler.drain_tasks().is_empty());
}
