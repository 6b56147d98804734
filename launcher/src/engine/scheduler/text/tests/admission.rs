//! What a task waits for besides the cache: room for its state, its pictures, and a self-test.

use std::sync::Arc;

use crynux_protocol::images::{Picture, VisionInput};

use super::*;
use crate::engine::Request;

#[test]
fn rows_with_a_state_stay_within_the_plan_and_a_larger_task_runs_alone() {
    for numerics in [REFERENCE, INVARIANT] {
        let mut rig = Rig::new(numerics, 1, 1 << 20);
        rig.scheduler.shape.row_capacity = Some(16);
        for (id, rows) in (0..).zip([16, 16, 8, 7, 1, 1, 20, 1]) {
            rig.scheduler.submit(id, long_job(id, rows, 5, 9));
        }
        let mut most_tasks = 0;
        while rig.turn() {
            let rows: usize = rig.resident.values().map(|(job, _)| job.rows).sum();
            assert!(rows <= 16 || rig.resident.len() == 1, "{rows} rows");
            most_tasks = most_tasks.max(rig.resident.len());
        }
        assert_eq!(most_tasks, 3);
        assert!((0..8).all(|id| matches!(rig.last_update(id), Update::Done { .. })));
    }
}

/// Its picture's bytes stand for the task, whatever size it claims.
fn submit_with_picture(rig: &mut Rig, id: TaskId, pixels: usize) {
    let pictures = vec![Picture::blank(1, pixels)];
    let images = VisionInput { pictures, levels: Default::default(), positions: None };
    let job = Job { images: Some(images), ..long_job(id, 1, 5, 6) };
    let source = move || Ok(vec![Picture { height: 1, width: pixels, rgb: vec![id as u8] }]);
    let request = Request { pictures: Some(Arc::new(source)), ..job.into() };
    rig.scheduler.take(Order::Text(Task::new(id, request).into()));
}

/// Returns the tasks whose pictures were asked for.
fn decode_what_is_due(rig: &mut Rig) -> Vec<TaskId> {
    let due = Vec::from_iter(std::iter::from_fn(|| rig.scheduler.next_to_decode()));
    for (id, source) in &due {
        rig.scheduler.supply_pictures(*id, &mut Some(source()));
    }
    due.into_iter().map(|(id, _)| id).collect()
}

#[test]
fn pictures_are_decoded_at_their_turn_and_again_for_a_rerun() {
    for (pixels, ahead) in [(2 * PIXELS_AHEAD, 1), (PIXELS_AHEAD / 3, 3)] {
        let mut rig = Rig::new(REFERENCE, 2, 1 << 20);
        (0..8).for_each(|id| submit_with_picture(&mut rig, id, pixels));
        assert!(!rig.turn(), "a task was admitted without its pixels");
        assert_eq!(decode_what_is_due(&mut rig), Vec::from_iter(0..ahead));

        for turn in 0..200 {
            rig.turn();
            if turn == 4 {
                rig.interrupt();
            }
            decode_what_is_due(&mut rig);
            let is_decoded = |task: &&Task| task.decoded_pictures.is_some();
            let waiting = rig.scheduler.waiting.iter().filter(is_decoded).count();
            let sent = rig.sent.iter().filter(|work| matches!(work, Work::Admit { .. })).count();
            // After a fault the first in line is decoded beside those that were ahead.
            assert!(waiting + sent <= ahead as usize + 1, "{waiting} wait and {sent} are sent");
        }
        assert!(rig.scheduler.is_idle());
        assert_eq!(rig.admissions(0), 2);
        for work in &rig.executed {
            if let Work::Admit { task, job } = work {
                assert_eq!(job.images.as_ref().unwrap().pictures[0].rgb, [*task as u8]);
            }
        }
    }
}

#[test]
fn a_cancelled_tasks_pixels_count_until_their_decoding_ends() {
    let mut rig = Rig::new(INVARIANT, 1, 1 << 20);
    (0..2).for_each(|id| submit_with_picture(&mut rig, id, PIXELS_AHEAD));
    let (id, source) = rig.scheduler.next_to_decode().unwrap();
    rig.scheduler.cancel(id);
    assert!(decode_what_is_due(&mut rig).is_empty());
    rig.scheduler.supply_pictures(id, &mut Some(source()));
    assert_eq!(decode_what_is_due(&mut rig), [1]);
}

#[test]
fn pictures_that_cannot_be_decoded_fail_their_task_alone() {
    let mut rig = Rig::new(INVARIANT, 1, 1 << 20);
    submit_with_picture(&mut rig, 0, 1);
    rig.scheduler.submit(1, job(1, 1, 4));
    let (id, _) = rig.scheduler.next_to_decode().unwrap();
    rig.scheduler.supply_pictures(id, &mut Some(Err("why".into())));
    rig.finish();
    assert_eq!(rig.last_update(0), &Update::Failed(EngineError::Undecodable("why".into())));
    assert!(matches!(rig.last_update(1), Update::Done { .. }));
}

#[test]
fn a_self_test_runs_alone_until_it_passes_and_stays_with_its_group() {
    let mut rig = Rig::new(INVARIANT, 1, 1 << 20);
    rig.scheduler.submit(0, job(1, 1, 4));
    rig.scheduler.queue_self_test();
    for _ in 0..4 {
        (0..3).for_each(|_| assert!(rig.turn()));
        assert!(rig.resident.keys().eq(&[SELF_TEST]));
        rig.scheduler.blame(&[SELF_TEST], Blame::Crash, "why");
        rig.interrupt();
    }
    rig.finish();
    assert!([SELF_TEST, 0].iter().all(|&id| matches!(rig.last_update(id), Update::Done { .. })));

    rig.scheduler.queue_self_test();
    assert!(rig.scheduler.take_back().is_empty());
}
