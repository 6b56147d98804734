//! Faults in a paged cache's steps: which tasks fail, and how long the others are held up.

use super::*;

/// Runs everything, with a fault in each step for which `fails` holds. Returns how many there were.
fn run_with_faults(
    harness: &mut Harness,
    fault: TaskFault,
    fails: impl Fn(&Harness, &Work) -> bool,
) -> usize {
    for faults in 0..20 {
        let work = loop {
            harness.sent.extend(std::iter::from_fn(|| harness.scheduler.schedule(harness.now)));
            if let Some(work) = harness.sent.front().filter(|work| fails(harness, work)) {
                break work.clone();
            }
            if !harness.turn() {
                return faults;
            }
        };
        harness.scheduler.on_task_fault(&work.tasks(), fault, "why");
        harness.interrupt();
    }
    panic!("the faults have no end")
}

fn has_failed(harness: &Harness, id: TaskId) -> bool {
    matches!(harness.last_update(id), TaskUpdate::Failed(_))
}

#[test]
fn a_batch_runs_alone_only_past_a_crash_and_only_its_cause_fails() {
    let mut harness = Harness::new(paged(DENSE, 1));
    (0..8).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 5, 200)));
    let crashes = |_: &Harness, work: &Work| matches!(work, Work::Spans(spans) if spans.iter().any(|it| it.task == 3 && it.positions.contains(&50)));
    assert_eq!(run_with_faults(&mut harness, TaskFault::Crash, crashes), 2);
    assert_eq!(Vec::from_iter((0..8).filter(|&id| has_failed(&harness, id))), [3]);
    assert!(harness.batches().iter().filter(|&&tasks| tasks == 7).count() > 100);
}

#[test]
fn a_task_whose_copies_run_out_of_memory_fails() {
    let mut harness = Harness::new(paged(DENSE, 1));
    harness.scheduler.submit(0, long_job(0, 4, 5, 9));
    let is_copy = |_: &Harness, work: &Work| matches!(work, Work::Copy(_));
    assert_eq!(run_with_faults(&mut harness, TaskFault::OutOfMemory, is_copy), 1);
    assert!(has_failed(&harness, 0));
}

#[test]
fn a_task_does_not_fail_for_memory_that_the_prefix_cache_held() {
    let mut harness = Harness::new(paged(DENSE, 1));
    harness.scheduler.submit(0, long_job(0, 1, 500, 1));
    harness.finish();
    harness.scheduler.submit(1, long_job(1, 1, 500, 1));
    let is_full = |harness: &Harness, work: &Work| {
        let CacheUsage { in_use, evictable, .. } = harness.scheduler.cache_usage().unwrap();
        matches!(work, Work::Spans(_)) && in_use + evictable > 600
    };
    assert_eq!(run_with_faults(&mut harness, TaskFault::OutOfMemory, is_full), 1);
    assert!(!has_failed(&harness, 1));
}
