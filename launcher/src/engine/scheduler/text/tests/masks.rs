//! Tasks with a grammar: when their masks are waited for, and what a bad grammar fails.

use super::*;
use crate::engine::{Request, TokenMatcher};

/// Allows every token that the simulated ranks sample, and one more that tells its history.
#[derive(Clone, Default)]
pub struct HistoryMatcher {
    tokens: Vec<Token>,
    fails_after: Option<usize>,
}

impl HistoryMatcher {
    pub fn failing_after(tokens: usize) -> Self {
        Self { fails_after: Some(tokens), ..Self::default() }
    }
}

pub fn mask_after(tokens: &[Token]) -> u32 {
    let hash = tokens.iter().fold(0, |hash, token| (hash * 7 + token + 1) % 19);
    0x7ff | 0x800 << hash
}

impl TokenMatcher for HistoryMatcher {
    fn fork(&self) -> Box<dyn TokenMatcher> {
        Box::new(self.clone())
    }

    fn advance(&mut self, token: Token) -> Result<(), String> {
        self.tokens.push(token);
        Ok(())
    }

    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        match self.fails_after == Some(self.tokens.len()) {
            true => Err("why".into()),
            false => Ok(vec![mask_after(&self.tokens)]),
        }
    }
}

impl Harness {
    pub fn submit_masked(&mut self, id: TaskId, job: Job, matcher: HistoryMatcher) {
        let request = Request { grammar: Some(Box::new(matcher)), ..job.into() };
        self.scheduler.add_task(TaskState::Text(TextTaskState::new(id, request).into()));
    }
}

/// Even tasks have a grammar.
fn mixed_batch(stages: usize) -> Harness {
    let mut harness = Harness::new(paged(DENSE, stages));
    for id in (0..8).step_by(2) {
        harness.submit_masked(id, long_job(id, 1, 5, 100), HistoryMatcher::default());
        harness.scheduler.submit(id + 1, long_job(id + 1, 1, 5, 100));
    }
    (0..60).for_each(|_| assert!(harness.turn()));
    harness
}

#[test]
fn masks_that_come_in_time_keep_the_batch_whole_and_the_ranks_busy() {
    for stages in [1, 2] {
        let mut harness = mixed_batch(stages);
        for _ in 0..20 {
            assert!(harness.turn() && harness.sent.iter().any(is_decode), "the ranks stand idle");
        }
        assert_eq!(harness.batches().last_chunk(), Some(&[8 / stages; 10]), "{stages} stages");
    }
}

#[test]
fn a_slow_grammar_holds_up_only_its_own_task() {
    for stages in [1, 2] {
        let mut harness = mixed_batch(stages);
        harness.slow_jobs = 1;
        (0..40).for_each(|_| assert!(harness.turn()));
        let before = Vec::from_iter((0..8).map(|id| harness.streamed(id).len()));
        (0..20).for_each(|_| assert!(harness.turn()));
        let stalled = (0..8).filter(|&id| harness.streamed(id).len() == before[id as usize]);
        assert_eq!(stalled.count(), 1);
        harness.finish();
        assert!((0..8).all(|id| harness.streamed(id).len() == 100));
    }
}

#[test]
fn a_grammar_that_fails_or_is_left_no_token_fails_only_its_task() {
    let mut harness = Harness::new(paged(DENSE, 1));
    let failing = HistoryMatcher::failing_after(3);
    let mut banned = long_job(1, 1, 5, 9);
    banned.sampling.offsets.bias = (0..32).map(|token| (token, f32::NEG_INFINITY)).collect();
    harness.submit_masked(0, long_job(0, 2, 5, 9), failing);
    harness.submit_masked(1, banned, HistoryMatcher::default());
    harness.submit_masked(2, long_job(2, 1, 5, 9), HistoryMatcher::default());
    harness.finish();
    assert_eq!(harness.last_update(0), &TaskUpdate::Failed(EngineError::Grammar("why".into())));
    assert_eq!(harness.last_update(1), &TaskUpdate::Failed(EngineError::AllTokensBanned));
    assert_eq!([0, 1, 2].map(|id| harness.streamed(id).len()), [3, 0, 9]);
}
