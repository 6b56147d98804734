//! The text scheduler against simulated ranks: batching, preemption, faults and replay.

mod admission;
mod blame;
mod chunks;
mod masks;
mod prefix_cache;
mod ranks;
mod speculation;
mod whole_pictures;

use std::collections::BTreeMap;
use std::time::Duration;

use crynux_protocol::draft::{DrafterKind, Speculation};
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{Paging, PerPool};
use crynux_protocol::span::{Span, SpanKind};
use crynux_protocol::step::{BATCH_ROWS, MAX_RUNNING_TASKS, PAGE_TOKENS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::ranks::Ranks;
use super::*;

const EOS: Token = 0;
const CHUNK: usize = 128;
const WINDOW: usize = 100;
/// Ample blocks for a model whose layers are all full, all windowed, both, or full and linear.
const DENSE: [usize; 3] = [1000, 0, 0];
const WINDOWED: [usize; 3] = [0, 100, 0];
const MIXED: [usize; 3] = [1000, 100, 0];
const HYBRID: [usize; 3] = [1000, 0, 100];

fn token(seed: u64, row: usize, step: usize) -> Token {
    ((seed + 1) * (row as u64 + 3) * (step as u64 + 7) % 11) as Token
}

fn job(seed: u64, rows: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, eos_tokens: vec![EOS], ..Job::greedy(vec![1; 5], max_new_tokens) }
}

/// A job with no EOS token, which runs to `max_new_tokens`.
fn long_job(seed: u64, rows: usize, prompt: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, ..Job::greedy(vec![seed as Token; prompt], max_new_tokens) }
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

fn contiguous(tokens: usize, stages: usize) -> SchedulerLimits {
    let (kv_cache, speculation) = (KvCacheBudget::Contiguous { tokens }, Speculation::Off);
    SchedulerLimits { kv_cache, stages, row_capacity: None, speculation, drafter: None }
}

fn paging(blocks: [usize; 3]) -> Paging {
    let window = (blocks[1] > 0).then_some(WINDOW);
    let dtype = Default::default();
    Paging { dtype, blocks: PerPool(blocks), window, chunk_tokens: CHUNK, prefix_cache: true }
}

fn paged(blocks: [usize; 3], stages: usize) -> SchedulerLimits {
    SchedulerLimits { kv_cache: KvCacheBudget::Paged(paging(blocks)), ..contiguous(0, stages) }
}

struct Harness {
    scheduler: TextScheduler,
    ranks: Ranks,
    sent: VecDeque<Work>,
    delivered: BTreeMap<TaskId, Vec<TaskUpdate>>,
    executed: Vec<Work>,
    /// How many of the next mask jobs wait in `delayed` and do not run at once.
    slow_jobs: usize,
    delayed: Vec<MaskJob>,
    now: Instant,
    /// The milliseconds that a step takes.
    time_of: fn(&Work) -> f64,
}

impl Harness {
    fn new(limits: SchedulerLimits) -> Self {
        let (sent, delivered, executed, delayed) = Default::default();
        let (scheduler, ranks) = (TextScheduler::new(limits), Ranks::new(limits));
        let (now, time_of) = (Instant::now(), speculation::on_a_card);
        Self { scheduler, ranks, sent, delivered, executed, slow_jobs: 0, delayed, now, time_of }
    }

    /// Sends what can be sent, and finishes the oldest step. False if there was none.
    fn turn(&mut self) -> bool {
        self.sent.extend(std::iter::from_fn(|| self.scheduler.schedule(self.now)));
        let mut jobs = self.scheduler.take_mask_jobs();
        let slow = self.slow_jobs.min(jobs.len());
        self.slow_jobs -= slow;
        self.delayed.extend(jobs.drain(..slow));
        jobs.into_iter().for_each(MaskJob::run);
        self.sent.extend(std::iter::from_fn(|| self.scheduler.schedule(self.now)));
        let work = self.sent.pop_front();
        if let Some(work) = &work {
            self.now += Duration::from_secs_f64((self.time_of)(work) / 1e3);
            self.scheduler.on_step_finished(self.ranks.run(work), self.now);
        }
        self.executed.extend(work.clone());
        for (id, update) in self.scheduler.take_updates() {
            self.delivered.entry(id).or_default().push(update);
        }
        work.is_some()
    }

    fn interrupt(&mut self) {
        self.scheduler.on_interrupted();
        self.sent.clear();
        self.ranks = Ranks::new(self.scheduler.limits);
    }

    fn run_delayed_jobs(&mut self) {
        self.slow_jobs = 0;
        self.delayed.drain(..).for_each(MaskJob::run);
    }

    fn finish(&mut self) {
        self.run_delayed_jobs();
        assert!((0..100_000).any(|_| !self.turn()), "the tasks get no further");
        assert!(self.scheduler.is_idle() && self.ranks.tasks.is_empty());
        assert!(
            self.scheduler.paged.iter().all(|paged| paged.blocks.is_unused()),
            "a block leaked"
        );
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.executed
            .iter()
            .flat_map(|work| if let Work::Spans(spans) = work { &spans[..] } else { &[] })
    }

    /// How many tasks each decode step carried.
    fn batches(&self) -> Vec<usize> {
        let decodes = self.executed.iter().filter(|work| is_decode(work));
        decodes.map(|work| work.tasks().len()).collect()
    }

    fn streamed(&self, id: TaskId) -> Vec<Vec<Token>> {
        let tokens = |update: &TaskUpdate| match update {
            TaskUpdate::Tokens(tokens) => Some(tokens.clone()),
            _ => None,
        };
        self.delivered.get(&id).into_iter().flatten().filter_map(tokens).collect()
    }

    fn cached_tokens(&self, id: TaskId) -> usize {
        let TaskUpdate::CachedTokens(tokens) = self.delivered[&id][0] else { panic!("task {id}") };
        tokens
    }

    fn admissions(&self, id: TaskId) -> usize {
        let admits = |work: &&Work| work.job().is_some() && work.tasks() == [id];
        self.executed.iter().filter(admits).count()
    }

    fn last_update(&self, id: TaskId) -> &TaskUpdate {
        self.delivered[&id].last().unwrap()
    }
}

fn is_decode(work: &Work) -> bool {
    matches!(work, Work::Spans(spans) if matches!(spans[0].kind, SpanKind::Decode | SpanKind::Verify))
}

#[derive(Clone, Debug)]
enum Event {
    Submit(Box<Job>),
    Cancel(TaskId),
    Interrupt,
    Turns(usize),
    DelayMasks(usize),
    RunDelayedMasks,
}

/// Its prompt is runs of two tokens, so it often shares a prefix with another, or with a reply.
fn branching_job() -> impl Strategy<Value = Job> {
    let run = (1..3 as Token, prop::sample::select(vec![1, 30, 63, 64, 128]));
    (0..99u64, 1..4usize, prop::collection::vec(run, 1..4), 1..90usize).prop_map(
        |(seed, rows, runs, new)| {
            let prompt = runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect();
            Job { seed, rows, ..Job::greedy(prompt, new) }
        },
    )
}

/// Any kind of cache, with room for the largest job alone and not much more.
fn tight_limits() -> impl Strategy<Value = SchedulerLimits> {
    (0..6usize, 1..4usize, 14..30usize, 12..20usize, 3..8usize).prop_map(
        |(kind, stages, pages, window_pages, states)| match kind {
            0 => contiguous(2 * pages * PAGE_TOKENS, stages),
            1 => paged([pages, 0, 0], stages),
            2 => paged([0, window_pages, 0], stages),
            3 => paged([pages, window_pages, 0], stages),
            4 => paged([pages, 0, states], stages),
            _ => paged([pages, window_pages, states], stages),
        },
    )
}

fn speculating(
    limits: impl Strategy<Value = SchedulerLimits>,
) -> impl Strategy<Value = SchedulerLimits> {
    let speculation = prop_oneof![
        Just(Speculation::Off),
        Just(Speculation::Auto),
        (1..16usize).prop_map(Speculation::Fixed)
    ];
    let drafter = prop::sample::select(vec![
        None,
        Some(DrafterKind::Model),
        Some(DrafterKind::PredictionHead),
    ]);
    (limits, speculation, drafter).prop_map(|(limits, speculation, drafter)| {
        let KvCacheBudget::Paged(paging) = limits.kv_cache else { return limits };
        let drafter = drafter.filter(|_| paging.blocks.0[0] > 0 && speculation != Speculation::Off);
        SchedulerLimits { speculation, drafter, ..limits }
    })
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (0..99u64, 1..3usize, 1..12usize).prop_map(|(seed, rows, tokens)| Event::Submit(job(seed, rows, tokens).into())),
        4 => branching_job().prop_map(|job| Event::Submit(job.into())),
        1 => (0..20u64).prop_map(Event::Cancel),
        1 => Just(Event::Interrupt),
        2 => (1..4usize).prop_map(Event::DelayMasks),
        2 => Just(Event::RunDelayedMasks),
        20 => (1..12usize).prop_map(Event::Turns),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn every_task_reads_only_its_own_blocks_and_gets_each_token_once(
        limits in speculating(tight_limits()),
        history in prop::collection::vec(event(), 0..100),
    ) {
        let mut harness = Harness::new(limits);
        let mut jobs: Vec<Option<Job>> = Vec::new();
        for event in history {
            match event {
                Event::Submit(job) if job.seed % 2 == 1 => {
                    harness.submit_masked(jobs.len() as TaskId, *job.clone(), Default::default());
                    jobs.push(Some(*job));
                }
                Event::Submit(job) => {
                    harness.scheduler.submit(jobs.len() as TaskId, *job.clone());
                    jobs.push(Some(*job));
                }
                Event::Cancel(id) => {
                    harness.scheduler.cancel(id);
                    jobs.get_mut(id as usize).map(Option::take);
                }
                Event::Interrupt => harness.interrupt(),
                Event::DelayMasks(count) => harness.slow_jobs = count,
                Event::RunDelayedMasks => harness.run_delayed_jobs(),
                Event::Turns(count) => (0..count).for_each(|_| _ = harness.turn()),
            }
        }
        harness.finish();
        for (id, job) in (0..).zip(jobs).filter_map(|(id, job)| Some((id, job?))) {
            let steps = expected_steps(&job);
            prop_assert_eq!(&harness.streamed(id), &steps);
            let last = harness.last_update(id);
            let TaskUpdate::Done { rows, digest, logits, .. } = last else { panic!("{last:?}") };
            prop_assert_eq!(logits, &(1..=steps.len() as u8).collect::<Vec<_>>());
            prop_assert_eq!(*digest, Some([steps.len() as u8; 32]));
            prop_assert_eq!(&rows[0], &steps.iter().map(|step| step[0]).collect::<Vec<_>>());
        }
    }
}

/// Sixteen tasks of 100 tokens, each submitted a step after the one before.
fn staggered(stages: usize) -> Harness {
    let mut harness = Harness::new(paged(DENSE, stages));
    for id in 0..16 {
        harness.scheduler.submit(id, long_job(id, 1, 5, 100));
        (0..3).for_each(|_| assert!(harness.turn()));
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
    while harness.ranks.tasks.len() > 1 {
        assert!(harness.turn());
        let has_steps_left = harness.scheduler.running.iter().any(TextTaskState::has_steps_left);
        assert!(!has_steps_left || harness.sent.iter().any(|work| matches!(work, Work::Spans(_))));
    }
}

#[test]
fn the_newest_task_is_preempted_when_the_kv_cache_is_full() {
    for stages in [1, 3] {
        // Each starts in one page and ends in three.
        let mut harness = Harness::new(paged([4, 0, 0], stages));
        (0..5).for_each(|id| harness.scheduler.submit(id, long_job(id, 1, 40, 120)));
        (0..9).for_each(|_| assert!(harness.turn()));
        assert!(
            harness.ranks.tasks.keys().eq(&[0, 1, 2, 3]),
            "nothing is reserved, and the fifth waits"
        );
        harness.finish();
        assert_eq!(harness.admissions(0), 1);
        assert!((2..5).contains(&harness.admissions(3)), "{}", harness.admissions(3));
        assert!((0..5).all(|id| harness.streamed(id).len() == 120));
    }
}

fn two_running_tasks() -> Harness {
    let mut harness = Harness::new(contiguous(100, 2));
    (0..2).for_each(|id| harness.scheduler.submit(id, job(1, 1, 4)));
    (0..2).for_each(|_| assert!(harness.turn()));
    assert_eq!(harness.ranks.tasks.len(), 2);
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
            assert_eq!(harness.ranks.tasks.len(), 1);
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
    let mut harness = Harness::new(contiguous(10, 1));
    harness.scheduler.submit(0, job(1, 2, 4));
    harness.scheduler.submit(1, job(1, 1, 4));
    harness.finish();
    assert_eq!(
        harness.last_update(0),
        &TaskUpdate::Failed(EngineError::OverCapacity { tokens: 16, capacity: 10 })
    );
    assert!(matches!(harness.last_update(1), TaskUpdate::Done { .. }));
}
