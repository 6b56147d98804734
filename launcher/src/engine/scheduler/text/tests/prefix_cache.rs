//! What the prefix cache finds. The simulated ranks check that what it finds is right.

use super::*;
use crate::engine::Request;

const EVERY_KIND: [[usize; 3]; 4] = [DENSE, WINDOWED, MIXED, HYBRID];

/// `shared` tokens that all such jobs have, and then `own` that depend on `id`.
fn branch(id: TaskId, shared: usize, own: usize) -> Job {
    Job::greedy([vec![1; shared], vec![id as Token + 2; own]].concat(), 70)
}

/// Runs a job to its end, and returns how many of its tokens were cached.
fn cached_tokens(harness: &mut Harness, request: impl Into<Request>) -> usize {
    let id = harness.delivered.len() as TaskId;
    harness.scheduler.add_task(TaskState::Text(TextTaskState::new(id, request.into()).into()));
    harness.finish();
    harness.cached_tokens(id)
}

#[test]
fn each_turn_of_a_chat_finds_the_last_turns_prompt_and_not_its_reply() {
    for blocks in EVERY_KIND {
        let mut harness = Harness::new(paged(blocks, 1));
        // The template ends each prompt with five tokens that the history lacks.
        let turns = [600, 900, 1030, 1300].map(|it| branch(it as TaskId, it - 5, 5));
        let cached = turns.map(|job| cached_tokens(&mut harness, job));
        assert_eq!(cached, [0, 576, 832, if blocks == HYBRID { 960 } else { 1024 }]);
    }
}

#[test]
fn a_repeated_prompt_still_computes_its_last_token() {
    let mut harness = Harness::new(paged(DENSE, 1));
    assert_eq!([0; 2].map(|_| cached_tokens(&mut harness, branch(0, 256, 0))), [0, 192]);
}

#[test]
fn a_state_is_kept_where_two_prompts_have_parted() {
    let mut harness = Harness::new(paged(HYBRID, 1));
    let cached = [0, 1, 2].map(|id| cached_tokens(&mut harness, branch(id, 330, 300)));
    assert_eq!(cached, [0, 0, 320]);
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_once() {
    for (blocks, stages) in EVERY_KIND.into_iter().zip([1, 2, 1, 3]) {
        let mut harness = Harness::new(paged(blocks, stages));
        (0..4).for_each(|id| harness.scheduler.submit(id, branch(id, 650, 200)));
        harness.finish();
        assert_eq!([0, 1, 2, 3].map(|id| harness.cached_tokens(id)), [0, 640, 640, 640]);
    }
}

#[test]
fn a_cancelled_prefill_goes_on_where_it_stopped() {
    for blocks in EVERY_KIND {
        let mut harness = Harness::new(paged(blocks, 1));
        harness.scheduler.submit(0, branch(0, 2000, 0));
        (0..4).for_each(|_| assert!(harness.turn()));
        harness.scheduler.cancel(0);
        harness.finish();
        let computed = harness.spans().last().unwrap().positions.end;
        assert_eq!(cached_tokens(&mut harness, branch(0, 2000, 0)), computed);
    }
}

#[test]
fn the_least_recently_used_prompt_is_evicted_from_its_end() {
    let mut harness = Harness::new(paged([14, 0, 0], 1));
    let jobs = [0, 1, 0, 2, 0, 1].map(|id| Job { max_new_tokens: 1, ..branch(id, 0, 330) });
    assert_eq!(jobs.map(|job| cached_tokens(&mut harness, job)), [0, 0, 320, 0, 320, 192]);
}

#[test]
fn a_long_prompt_does_not_push_out_another_chats_window() {
    let mut harness = Harness::new(paged([100, 16, 0], 1));
    let jobs = [branch(0, 0, 600), branch(1, 0, 3000), branch(0, 0, 700)];
    assert_eq!(jobs.map(|job| cached_tokens(&mut harness, job)), [0, 0, 576]);
}

#[test]
fn nothing_is_shared_across_salts_faults_or_with_the_cache_off() {
    let mut harness = Harness::new(paged(DENSE, 1));
    let salted = |salt: Option<&str>| Request {
        cache_salt: salt.map(Into::into),
        ..branch(0, 100, 0).into()
    };
    let salts = [None, Some("a"), Some("b"), Some("a"), None];
    assert_eq!(salts.map(|salt| cached_tokens(&mut harness, salted(salt))), [0, 0, 0, 64, 64]);
    harness.interrupt();
    assert_eq!(cached_tokens(&mut harness, salted(None)), 0);

    let kv_cache = KvCacheBudget::Paged(Paging { prefix_cache: false, ..paging(DENSE) });
    let mut harness = Harness::new(SchedulerLimits { kv_cache, ..paged(DENSE, 1) });
    assert_eq!([0; 2].map(|_| cached_tokens(&mut harness, salted(None))), [0, 0]);
}

#[test]
fn each_chat_takes_one_state_and_gets_it_back_after_a_miss() {
    let mut harness = Harness::new(paged([1000, 0, 8], 1));
    let mut hits = |chats: TaskId, turn: usize| {
        let prompts = (0..chats).map(|chat| branch(chat, 0, 200 * turn));
        prompts.map(|job| cached_tokens(&mut harness, job)).filter(|&cached| cached > 0).count()
    };
    let turns = [(7, 1), (7, 2), (7, 3), (7, 4), (20, 5), (7, 6), (7, 7), (7, 8)];
    assert_eq!(turns.map(|(chats, turn)| hits(chats, turn)), [0, 7, 7, 7, 7, 0, 7, 7]);
}

#[test]
fn a_shared_prefix_keeps_its_state_while_other_snapshots_come_and_go() {
    let mut harness = Harness::new(paged([1000, 0, 4], 1));
    let cached =
        Vec::from_iter((0..12).map(|id| cached_tokens(&mut harness, branch(id, 330, 300))));
    assert_eq!(cached[2..], [320; 10]);
}

#[test]
fn a_short_prompt_waits_only_for_the_prefix_that_it_shares() {
    let mut harness = Harness::new(paged(DENSE, 1));
    let jobs = [branch(0, 0, 20 * CHUNK), branch(1, 100, 21 * CHUNK), branch(2, 100, 20)];
    (0..).zip(jobs).for_each(|(id, job)| harness.scheduler.submit(id, job));
    harness.finish();
    assert_eq!(Vec::from_iter(harness.spans().map(|span| span.task).take(4)), [0, 1, 0, 2]);
    assert_eq!(harness.cached_tokens(2), 64);
}
