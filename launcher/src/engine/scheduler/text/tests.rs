//! The text scheduler against simulated ranks: batching, preemption, faults and replay.

mod admission;

use std::collections::BTreeMap;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{Batching, KvCache, Numerics};
use crynux_protocol::step::{BATCH_ROWS, DecodeInput, PAGE_TOKENS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::engine::kv_cache::KvCacheBudget;

const EOS: Token = 0;
const REFERENCE: Numerics = Numerics::Reference;
const INVARIANT: Numerics = Numerics::Invariant;

fn token(seed: u64, row: usize, step: usize) -> Token {
    ((seed + 1) * (row as u64 + 3) * (step as u64 + 7) % 11) as Token
}

fn job(seed: u64, rows: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, eos_tokens: vec![EOS], ..Job::greedy(vec![1; 5], max_new_tokens) }
}

/// A job with no EOS token, which runs to `max_new_tokens`.
fn long_job(seed: u64, rows: usize, prompt: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, ..Job::greedy(vec![1; prompt], max_new_tokens) }
}

/// The tokens of each step when a job runs alone and without faults.
fn expected_steps(job: &Job) -> Vec<Vec<Token>> {
    let mut steps: Vec<Vec<Token>> = Vec::new();
    let has_ended = |steps: &[Vec<Token>], row: usize| {
        steps.iter().any(|step| job.eos_tokens.contains(&step[row]))
    };
    while steps.len() < job.max_new_tokens && !(0..job.rows).all(|row| has_ended(&steps, row)) {
        steps.push((0..job.rows).map(|row| token(job.seed, row, steps.len())).collect());
    }
    steps
}

/// A scheduler with ranks that check every step that they are sent.
struct Harness {
    scheduler: TextScheduler,
    limits: SchedulerLimits,
    sent: VecDeque<Work>,
    /// Each task that the ranks hold, and how many steps it has run.
    on_ranks: BTreeMap<TaskId, (Job, usize)>,
    delivered: BTreeMap<TaskId, Vec<TaskUpdate>>,
    executed: Vec<Work>,
}

fn limits(numerics: Numerics, stages: usize, token_capacity: usize) -> SchedulerLimits {
    let kv_cache = KvCacheBudget { layout: numerics.kv_cache(), token_capacity };
    SchedulerLimits { kv_cache, batching: numerics.batching(), stages, row_capacity: None }
}

impl Harness {
    fn new(numerics: Numerics, stages: usize, token_capacity: usize) -> Self {
        let limits = limits(numerics, stages, token_capacity);
        let (sent, on_ranks, delivered, executed) = Default::default();
        Self { scheduler: TextScheduler::new(limits), limits, sent, on_ranks, delivered, executed }
    }

    /// As the ranks count it: a prompt's full pages once, and each row's other pages as it grows.
    fn cache_in_use(&self) -> usize {
        let of_task = |(job, steps): &(Job, usize)| {
            if self.limits.kv_cache.layout == KvCache::Contiguous {
                return job.rows * job.cached_positions();
            }
            let pages = (job.prompt.len() + steps - 2) / PAGE_TOKENS + 1;
            (job.rows * pages - (job.rows - 1) * (job.prompt.len() / PAGE_TOKENS)) * PAGE_TOKENS
        };
        self.on_ranks.values().map(of_task).sum()
    }

    /// Sends what can be sent, and finishes the oldest step. False if there was none.
    fn turn(&mut self) -> bool {
        self.sent.extend(std::iter::from_fn(|| self.scheduler.schedule()));
        let work = self.sent.pop_front();
        let outputs = match &work {
            Some(Work::Admit { task, job }) => {
                assert!(self.on_ranks.insert(*task, (Job::clone(job), 0)).is_none());
                Some(vec![self.sample(*task)])
            }
            Some(Work::Decode(inputs)) => {
                let rows: usize =
                    inputs.iter().map(|input| self.on_ranks[&input.task].0.rows).sum();
                assert!(
                    inputs.len() == 1
                        || (self.limits.batching == Batching::Continuous && rows <= BATCH_ROWS)
                );
                Some(inputs.iter().map(|input| self.decode(input)).collect())
            }
            Some(Work::Image { .. }) => unreachable!("a text scheduler sends no image steps"),
            Some(Work::Release(task)) => {
                Some(self.on_ranks.remove(task).map(|_| Vec::new()).unwrap())
            }
            None => None,
        };
        assert!(self.cache_in_use() <= self.limits.kv_cache.token_capacity);
        self.executed.extend(work.clone());
        outputs.into_iter().for_each(|outputs| self.scheduler.on_step_finished(outputs));
        for (id, update) in self.scheduler.take_updates() {
            self.delivered.entry(id).or_default().push(update);
        }
        work.is_some()
    }

    fn decode(&mut self, input: &DecodeInput) -> TaskOutput {
        let (job, steps) = &self.on_ranks[&input.task];
        assert!(*steps < job.max_new_tokens, "the cache has no room for this step");
        let last = (0..job.rows).map(|row| token(job.seed, row, steps - 1)).collect();
        assert_eq!(input.tokens, self.limits.is_pipelined().then_some(last));
        self.sample(input.task)
    }

    fn sample(&mut self, task: TaskId) -> TaskOutput {
        let (job, steps) = self.on_ranks.get_mut(&task).unwrap();
        let tokens = (0..job.rows).map(|row| token(job.seed, row, *steps)).collect();
        *steps += 1;
        TaskOutput {
            task,
            tokens: Some(tokens),
            beams: None,
            digest: Some([*steps as u8; 32]),
            logits: vec![*steps as u8],
            logprobs: Vec::new(),
            image: None,
        }
    }

    fn interrupt(&mut self) {
        self.scheduler.on_interrupted();
        self.sent.clear();
        self.on_ranks.clear();
    }

    fn finish(&mut self) {
        while self.turn() {}
        assert!(self.scheduler.is_idle() && self.on_ranks.is_empty());
    }

    /// How many tasks each decode step carried.
    fn batches(&self) -> Vec<usize> {
        let decodes = self.executed.iter().filter(|work| matches!(work, Work::Decode(_)));
        decodes.map(|work| work.tasks().len()).collect()
    }

    fn admissions(&self, id: TaskId) -> usize {
        let admits = |work: &&Work| matches!(work, Work::Admit { task, .. } if *task == id);
        self.executed.iter().filter(admits).count()
    }

    fn last_update(&self, id: TaskId) -> &TaskUpdate {
        self.delivered[&id].last().unwrap()
    }
}

#[derive(Clone, Debug)]
enum Event {
    Submit(Box<Job>),
    Cancel(TaskId),
    Interrupt,
    Turn,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (0..99u64, 1..3usize, 1..12usize).prop_map(|(seed, rows, tokens)| Event::Submit(job(seed, rows, tokens).into())),
        2 => (0..99u64, 1..4usize, 50..70usize, 1..20usize).prop_map(|(seed, rows, prompt, tokens)| Event::Submit(long_job(seed, rows, prompt, tokens).into())),
        1 => (0..20u64).prop_map(Event::Cancel),
        1 => Just(Event::Interrupt),
        20 => Just(Event::Turn),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn every_task_gets_each_of_its_tokens_once(
        numerics in prop::sample::select(vec![REFERENCE, INVARIANT]),
        stages in 1..4usize,
        pages in 6..24usize,
        history in prop::collection::vec(event(), 0..150),
    ) {
        let mut harness = Harness::new(numerics, stages, pages * PAGE_TOKENS);
        let mut jobs: Vec<Option<Job>> = Vec::new();
        for event in history {
            match event {
                Event::Submit(job) => {
                    harness.scheduler.submit(jobs.len() as TaskId, *job.clone());
                    jobs.push(Some(*job));
                }
                Event::Cancel(id) => {
                    harness.scheduler.cancel(id);
                    jobs.get_mut(id as usize).map(Option::take);
                }
                Event::Interrupt => harness.interrupt(),
                Event::Turn => drop(harness.turn()),
            }
        }
        harness.finish();
        for (id, job) in (0..).zip(jobs).filter_map(|(id, job)| Some((id, job?))) {
            let steps = expected_steps(&job);
            let (last, streamed) = harness.delivered[&id].split_last().unwrap();
            prop_assert_eq!(streamed, steps.iter().cloned().map(TaskUpdate::Tokens).collect::<Vec<_>>());
            let TaskUpdate::Done { rows, digest, logits, .. } = last else { panic!("{last:?}") };
            prop_assert_eq!(logits, &(1..=steps.len() as u8).collect::<Vec<_>>());
            prop_assert_eq!(*digest, Some([steps.len() as u8; 32]));
            prop_assert_eq!(&rows[0], &steps.iter().map(|step| step[0]).collect::<Vec<_>>());
        }
    }
}

/// Sixteen tasks of 100 tokens, each submitted a step after the one before.
fn staggered(stages: usize) -> Harness {
    let mut harness = Harness::new(INVARIANT, stages, 1 << 20);
    for id in 0..16 {
        harness.scheduler.submit(id, long_job(id, 1, 5, 100));
        (0..2).for_each(|_| assert!(harness.turn()));
    }
    harness
}

#[test]
fn tasks_that_come_one_by_one_merge_into_a_batch_for_each_stage() {
    for stages in [1, 2, 4] {
        let mut harness = staggered(stages);
        (0..40).for_each(|_| assert!(harness.turn()));
        assert_eq!(harness.batches().last_chunk(), Some(&[16 / stages; 20]), "{stages} stages");
        assert_eq!(harness.sent.len(), stages.max(2) - 1, "a stage would stand idle");
    }
}

#[test]
fn a_task_that_leaves_does_not_hold_up_the_next_step() {
    let mut harness = staggered(1);
    while harness.on_ranks.len() > 1 {
        assert!(harness.turn());
        let has_steps_left = harness.scheduler.running.iter().any(TextTaskState::has_steps_left);
        assert!(!has_steps_left || harness.sent.iter().any(|work| matches!(work, Work::Decode(_))));
    }
}

#[test]
fn the_newest_task_is_preempted_when_the_kv_cache_is_full() {
    for stages in [1, 3] {
        // Each starts in one page and ends in three.
        let mut harness = Harness::new(INVARIANT, stages, 4 * PAGE_TOKENS);
        (0..5).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 40, 120)));
        (0..9).for_each(|_| assert!(harness.turn()));
        assert!(
            harness.on_ranks.keys().eq(&[0, 1, 2, 3]),
            "nothing is reserved, and the fifth waits"
        );
        harness.finish();
        assert_eq!(harness.admissions(0), 1);
        assert!((2..5).contains(&harness.admissions(3)), "{}", harness.admissions(3));
        assert!(harness.delivered.values().all(|updates| updates.len() == 121));
    }
}

fn two_running_tasks() -> Harness {
    let mut harness = Harness::new(REFERENCE, 2, 100);
    (0..2).for_each(|id| harness.scheduler.submit(id, job(1, 1, 4)));
    (0..2).for_each(|_| assert!(harness.turn()));
    assert_eq!(harness.on_ranks.len(), 2);
    harness
}

#[test]
fn a_task_runs_alone_after_a_fault_and_fails_alone_after_a_second() {
    for (fault, error) in [
        (TaskFault::Crash, EngineError::RepeatedCrash("why".into())),
        (TaskFault::OutOfMemory, EngineError::OutOfMemory("why".into())),
    ] {
        let mut harness = two_running_tasks();
        for _ in 0..2 {
            harness.scheduler.on_task_fault(&[0], fault, "why");
            harness.interrupt();
            (0..2).for_each(|_| assert!(harness.turn()));
            assert_eq!(harness.on_ranks.len(), 1);
        }
        harness.finish();
        assert_eq!(harness.last_update(0), &TaskUpdate::Failed(error));
        assert!(matches!(harness.last_update(1), TaskUpdate::Done { .. }));
    }
}

#[test]
fn a_replay_that_differs_is_an_error_and_never_a_result() {
    let mut harness = two_running_tasks();
    harness.interrupt();
    harness.scheduler.waiting[0].job.seed = 2;
    harness.finish();
    assert_eq!(harness.last_update(0), &TaskUpdate::Failed(EngineError::Diverged(1)));
}

#[test]
fn a_task_that_no_longer_fits_fails_and_blocks_nobody() {
    let mut harness = Harness::new(REFERENCE, 1, 10);
    harness.scheduler.submit(0, job(1, 2, 4));
    harness.scheduler.submit(1, job(1, 1, 4));
    harness.finish();
    assert_eq!(
        harness.last_update(0),
        &TaskUpdate::Failed(EngineError::OverCapacity { tokens: 16, capacity: 10 })
    );
    assert!(matches!(harness.last_update(1), TaskUpdate::Done { .. }));
}
