//! How many drafts the scheduler asks for, against a clock that the simulated steps advance.

use super::masks::HistoryMatcher;
use super::*;
use crate::engine::{DraftCounts, Request};

const TOKENS: usize = 600;

fn positions(work: &Work) -> f64 {
    let Work::Spans(spans) = work else { return 0.0 };
    spans.iter().map(|span| span.positions.len()).sum::<usize>() as f64
}

fn rounds(work: &Work) -> f64 {
    let Work::Draft(requests) = work else { return 0.0 };
    requests.iter().map(|request| request.count).max().unwrap() as f64
}

/// Eight positions take a fifth longer than one, and a draft takes a tenth of a pass.
pub fn on_a_card(work: &Work) -> f64 {
    let pass = 10.0 + 0.15 * positions(work) + if has_drafts(work) { 1.0 } else { 0.0 };
    rounds(work) + if positions(work) > 0.0 { pass } else { 0.0 }
}

/// Every position costs as much as the first.
fn compute_bound(work: &Work) -> f64 {
    rounds(work) + 10.0 * positions(work)
}

fn has_drafts(work: &Work) -> bool {
    matches!(work, Work::Spans(spans) if spans.iter().any(|span| !span.drafts().is_empty()))
}

/// Right for 70% of the steps, in no simple pattern.
fn mostly(step: usize) -> bool {
    (step as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23).wrapping_mul(77) % 1000 < 700
}

fn speculating(speculation: Speculation, drafter: Option<DrafterKind>, stages: usize) -> Harness {
    Harness::new(SchedulerLimits { speculation, drafter, ..paged(DENSE, stages) })
}

impl Harness {
    fn submit_scripted(&mut self, id: TaskId, tokens: usize, is_right: fn(usize) -> bool) {
        let draft = |step| token(id, 0, step) + Token::from(!is_right(step));
        let scripted_drafts = Some((0..tokens).map(draft).collect());
        let request = Request { scripted_drafts, ..long_job(id, 1, 5, tokens).into() };
        self.scheduler.add_task(TaskState::Text(TextTaskState::new(id, request).into()));
    }

    fn drafts(&self, id: TaskId) -> DraftCounts {
        let counts = self.delivered[&id].iter().filter_map(|update| match update {
            TaskUpdate::Drafts(counts) => Some(*counts),
            _ => None,
        });
        counts.fold(DraftCounts::default(), DraftCounts::plus)
    }
}

/// How many times as fast scripted tasks end with `auto` as without drafts.
fn speedup(tasks: u64, time_of: fn(&Work) -> f64, is_right: fn(usize) -> bool) -> f64 {
    let [plain, auto] = [Speculation::Off, Speculation::Auto].map(|speculation| {
        let mut harness = Harness { time_of, ..speculating(speculation, None, 1) };
        let (started, tokens) = (harness.now, if tasks > 8 { 100 } else { TOKENS });
        (0..tasks).for_each(|id| harness.submit_scripted(id, tokens, is_right));
        harness.finish();
        (harness.now - started).as_secs_f64()
    });
    plain / auto
}

#[test]
fn good_drafts_are_used_where_they_are_cheap() {
    assert!(speedup(1, on_a_card, |_| true) > 9.0);
    assert!(speedup(1, on_a_card, mostly) > 2.4);
    assert!(speedup(8, on_a_card, mostly) > 1.7);
}

#[test]
fn drafts_cost_next_to_nothing_where_they_do_not_pay() {
    for tasks in [1, 8, 64] {
        for (time_of, is_right) in
            [(on_a_card as fn(&_) -> _, (|_| false) as fn(_) -> _), (compute_bound, mostly)]
        {
            let speedup = speedup(tasks, time_of, is_right);
            assert!(speedup > 0.97, "{tasks} tasks: {speedup}");
        }
    }
}

#[test]
fn a_source_that_was_given_up_is_used_again_once_it_is_right() {
    let speedup = speedup(1, on_a_card, |step| step > TOKENS / 4);
    assert!(speedup > 2.0, "{speedup}");
}

#[test]
fn a_drafter_that_is_never_right_gives_way_to_look_up() {
    for (drafter, stages) in [(DrafterKind::Model, 1), (DrafterKind::PredictionHead, 3)] {
        let mut harness = speculating(Speculation::Auto, Some(drafter), stages);
        harness.ranks.is_draft_right = |_| false;
        // Its tokens repeat after eleven.
        harness.scheduler.submit(0, long_job(1, 1, 5, TOKENS));
        harness.finish();
        let drafter_rounds: f64 = harness.executed.iter().map(rounds).sum();
        assert!((1.0..30.0).contains(&drafter_rounds), "{drafter_rounds}");
        assert!(harness.drafts(0).accepted_tokens > 500);
    }
}

#[test]
fn tasks_with_and_without_drafts_stay_in_one_batch() {
    let mut harness = speculating(Speculation::Fixed(3), Some(DrafterKind::Model), 1);
    harness.scheduler.submit(0, long_job(0, 1, 5, 400));
    harness.scheduler.submit(1, long_job(1, 2, 5, 400));
    harness.submit_masked(2, long_job(2, 1, 5, 400), HistoryMatcher::default());
    (0..100).for_each(|_| assert!(harness.turn()));
    assert_eq!(harness.batches().last_chunk(), Some(&[3; 20]));
    assert_eq!([0, 1, 2].map(|id| harness.drafts(id).accepted_tokens > 0), [true, false, true]);
}

#[test]
fn the_counts_are_those_of_the_spans() {
    let mut harness = speculating(Speculation::Fixed(4), None, 1);
    harness.submit_scripted(0, 12, |step| step != 3);
    harness.finish();
    // Tokens 1 to 4, of which two are right; 4 to 7; and 9 and 10, before the last token.
    assert_eq!(harness.drafts(0), DraftCounts { drafted_tokens: 10, accepted_tokens: 8 });
}

#[test]
fn a_grammar_fails_at_the_same_token_with_drafts_and_never_for_a_rejected_one() {
    for is_draft_right in [(|_| true) as fn(_) -> _, |step| step != 3] {
        let mut harness = speculating(Speculation::Fixed(8), Some(DrafterKind::Model), 1);
        harness.ranks.is_draft_right = is_draft_right;
        harness.ranks.checks_masks = false;
        harness.submit_masked(0, long_job(0, 1, 5, 20), HistoryMatcher::failing_after(6));
        harness.finish();
        assert_eq!(harness.last_update(0), &TaskUpdate::Failed(EngineError::Grammar("why".into())));
        assert_eq!(harness.streamed(0).len(), 6);
    }
}

#[test]
fn drafts_take_no_page_that_another_task_needs_next() {
    let limits = SchedulerLimits { speculation: Speculation::Fixed(15), ..paged([3, 0, 0], 1) };
    let mut harness = Harness::new(limits);
    // Only the second ever needs the third page, and the first's drafts reach into it early.
    harness.submit_scripted(0, 200, |_| false);
    harness.scheduler.submit(1, long_job(1, 1, 10, 58));
    while harness.streamed(1).len() < 58 {
        assert!(harness.turn());
    }
    assert_eq!(harness.admissions(1), 1);
}

#[test]
fn the_batches_of_a_pipeline_share_the_memory_for_unconfirmed_drafts() {
    let limits = SchedulerLimits { speculation: Speculation::Fixed(15), ..paged(HYBRID, 4) };
    let (mut harness, mut last_spans) = (Harness::new(limits), BTreeMap::new());
    (0..8).for_each(|id| harness.submit_scripted(id, 400, |_| false));
    (0..100).for_each(|_| assert!(harness.turn()));
    let totals = harness.spans().map(|span| {
        last_spans.insert(span.task, span.positions.len() * span.drafts().len().min(1));
        last_spans.values().sum::<usize>()
    });
    assert_eq!(totals.max(), Some(crynux_protocol::draft::MAX_UNCONFIRMED_POSITIONS));
}

#[test]
fn a_draft_model_that_is_far_behind_catches_up_between_passes() {
    let mut harness = speculating(Speculation::Fixed(3), Some(DrafterKind::Model), 1);
    (0..4).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 5, TOKENS)));
    while harness.streamed(0).len() < TOKENS / 2 {
        assert!(harness.turn());
    }
    let before = harness.drafts(0);
    harness.interrupt();
    harness.finish();
    let tokens = harness.executed.iter().map(|work| match work {
        Work::Draft(requests) => requests.iter().map(|it| it.tokens.len()).sum(),
        _ => 0,
    });
    assert_eq!(tokens.max(), Some(2 * BATCH_ROWS));
    assert!(harness.drafts(0).accepted_tokens > before.accepted_tokens + 150);
}

#[test]
fn a_task_whose_drafts_ran_out_of_memory_goes_on_without_any() {
    let mut harness = speculating(Speculation::Fixed(3), None, 1);
    harness.submit_scripted(0, 100, |_| true);
    (0..5).for_each(|_| assert!(harness.turn()));
    let before = harness.drafts(0);
    harness.scheduler.on_task_fault(&[0], TaskFault::OutOfMemory, "why");
    harness.interrupt();
    harness.finish();
    assert_eq!((harness.streamed(0).len(), harness.drafts(0)), (100, before));
}

#[test]
fn a_long_context_is_not_judged_by_the_times_of_a_short_one() {
    let time_of = |work: &Work| {
        let is_long = matches!(work, Work::Spans(spans) if spans[0].positions.start > 9000);
        on_a_card(work) * if is_long { 8.0 } else { 1.0 }
    };
    let mut harness = Harness { time_of, ..speculating(Speculation::Auto, None, 1) };
    harness.submit_scripted(0, 100, mostly);
    harness.finish();
    let scripted_drafts = Some((0..100).map(|step| token(1, 0, step)).collect());
    let request = Request { scripted_drafts, ..long_job(1, 1, 9001, 100).into() };
    harness.scheduler.add_task(TaskState::Text(TextTaskState::new(1, request).into()));
    harness.finish();
    let passes = harness.spans().filter(|span| span.task == 1 && !span.is_prompt()).count();
    assert!(passes < 20, "{passes}");
}
