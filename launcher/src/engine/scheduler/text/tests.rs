mod admission;

use std::collections::BTreeMap;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{Batching, KvCache, Numerics};
use crynux_protocol::step::{BATCH_ROWS, DecodeInput, PAGE_TOKENS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::engine::kv_cache::KvCacheBudget;

const END: Token = 0;
const REFERENCE: Numerics = Numerics::Reference;
const INVARIANT: Numerics = Numerics::Invariant;

fn token(seed: u64, row: usize, step: usize) -> Token {
    ((seed + 1) * (row as u64 + 3) * (step as u64 + 7) % 11) as Token
}

fn job(seed: u64, rows: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, eos_tokens: vec![END], ..Job::greedy(vec![1; 5], max_new_tokens) }
}

/// It has no end token, so it runs to its length.
fn long_job(seed: u64, rows: usize, prompt: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, ..Job::greedy(vec![1; prompt], max_new_tokens) }
}

/// What a job gives when nothing else happens.
fn quiet_steps(job: &Job) -> Vec<Vec<Token>> {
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
struct Rig {
    scheduler: Scheduler,
    shape: SchedulerLimits,
    sent: VecDeque<Work>,
    /// Each resident task, and how many steps it has run.
    resident: BTreeMap<TaskId, (Job, usize)>,
    delivered: BTreeMap<TaskId, Vec<Update>>,
    executed: Vec<Work>,
}

fn shape(numerics: Numerics, stages: usize, token_capacity: usize) -> SchedulerLimits {
    let kv_cache = KvCacheBudget { layout: numerics.kv_cache(), token_capacity };
    SchedulerLimits { kv_cache, batching: numerics.batching(), stages, row_capacity: None }
}

impl Rig {
    fn new(numerics: Numerics, stages: usize, token_capacity: usize) -> Self {
        let shape = shape(numerics, stages, token_capacity);
        let (sent, resident, delivered, executed) = Default::default();
        Self { scheduler: Scheduler::new(shape), shape, sent, resident, delivered, executed }
    }

    /// As the ranks take it: a prompt's full pages once, and each row's other pages as it grows.
    fn cache_in_use(&self) -> usize {
        let of_task = |(job, steps): &(Job, usize)| {
            if self.shape.kv_cache.layout == KvCache::Contiguous {
                return job.rows * job.cached_positions();
            }
            let pages = (job.prompt.len() + steps - 2) / PAGE_TOKENS + 1;
            (job.rows * pages - (job.rows - 1) * (job.prompt.len() / PAGE_TOKENS)) * PAGE_TOKENS
        };
        self.resident.values().map(of_task).sum()
    }

    /// Sends what can be sent, and finishes the oldest step. False if there was none.
    fn turn(&mut self) -> bool {
        self.sent.extend(std::iter::from_fn(|| self.scheduler.next_work()));
        let work = self.sent.pop_front();
        let sampled = match &work {
            Some(Work::Admit { task, job }) => {
                assert!(self.resident.insert(*task, (Job::clone(job), 0)).is_none());
                Some(vec![self.sample(*task)])
            }
            Some(Work::Decode(feeds)) => {
                let rows: usize = feeds.iter().map(|feed| self.resident[&feed.task].0.rows).sum();
                assert!(
                    feeds.len() == 1
                        || (self.shape.batching == Batching::Continuous && rows <= BATCH_ROWS)
                );
                Some(feeds.iter().map(|feed| self.feed(feed)).collect())
            }
            Some(Work::Image { .. }) => unreachable!("text is not painted"),
            Some(Work::Release(task)) => {
                Some(self.resident.remove(task).map(|_| Vec::new()).unwrap())
            }
            None => None,
        };
        assert!(self.cache_in_use() <= self.shape.kv_cache.token_capacity);
        self.executed.extend(work.clone());
        sampled.into_iter().for_each(|sampled| self.scheduler.stepped(sampled));
        for (id, update) in self.scheduler.take_updates() {
            self.delivered.entry(id).or_default().push(update);
        }
        work.is_some()
    }

    fn feed(&mut self, feed: &DecodeInput) -> TaskOutput {
        let (job, steps) = &self.resident[&feed.task];
        assert!(*steps < job.max_new_tokens, "the cache has no room for this step");
        let last = (0..job.rows).map(|row| token(job.seed, row, steps - 1)).collect();
        assert_eq!(feed.tokens, self.shape.is_pipelined().then_some(last));
        self.sample(feed.task)
    }

    fn sample(&mut self, task: TaskId) -> TaskOutput {
        let (job, steps) = self.resident.get_mut(&task).unwrap();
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
        self.scheduler.interrupted();
        self.sent.clear();
        self.resident.clear();
    }

    fn finish(&mut self) {
        while self.turn() {}
        assert!(self.scheduler.is_idle() && self.resident.is_empty());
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

    fn last_update(&self, id: TaskId) -> &Update {
        self.delivered[&id].last().unwrap()
    }
}

#[derive(Clone, Debug)]
enum Happening {
    Submit(Box<Job>),
    Cancel(TaskId),
    Interrupt,
    Turn,
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        3 => (0..99u64, 1..3usize, 1..12usize).prop_map(|(seed, rows, tokens)| Happening::Submit(job(seed, rows, tokens).into())),
        2 => (0..99u64, 1..4usize, 50..70usize, 1..20usize).prop_map(|(seed, rows, prompt, tokens)| Happening::Submit(long_job(seed, rows, prompt, tokens).into())),
        1 => (0..20u64).prop_map(Happening::Cancel),
        1 => Just(Happening::Interrupt),
        20 => Just(Happening::Turn),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn every_task_gets_each_of_its_tokens_once(
        numerics in prop::sample::select(vec![REFERENCE, INVARIANT]),
        stages in 1..4usize,
        pages in 6..24usize,
        history in prop::collection::vec(happening(), 0..150),
    ) {
        let mut rig = Rig::new(numerics, stages, pages * PAGE_TOKENS);
        let mut jobs: Vec<Option<Job>> = Vec::new();
        for happening in history {
            match happening {
                Happening::Submit(job) => {
                    rig.scheduler.submit(jobs.len() as TaskId, *job.clone());
                    jobs.push(Some(*job));
                }
                Happening::Cancel(id) => {
                    rig.scheduler.cancel(id);
                    jobs.get_mut(id as usize).map(Option::take);
                }
                Happening::Interrupt => rig.interrupt(),
                Happening::Turn => drop(rig.turn()),
            }
        }
        rig.finish();
        for (id, job) in (0..).zip(jobs).filter_map(|(id, job)| Some((id, job?))) {
            let steps = quiet_steps(&job);
            let (last, streamed) = rig.delivered[&id].split_last().unwrap();
            prop_assert_eq!(streamed, steps.iter().cloned().map(Update::Tokens).collect::<Vec<_>>());
            let Update::Done { rows, digest, logits, .. } = last else { panic!("{last:?}") };
            prop_assert_eq!(logits, &(1..=steps.len() as u8).collect::<Vec<_>>());
            prop_assert_eq!(*digest, Some([steps.len() as u8; 32]));
            prop_assert_eq!(&rows[0], &steps.iter().map(|step| step[0]).collect::<Vec<_>>());
        }
    }
}

/// Sixteen tasks of 100 tokens, each submitted a step after the one before.
fn staggered(stages: usize) -> Rig {
    let mut rig = Rig::new(INVARIANT, stages, 1 << 20);
    for id in 0..16 {
        rig.scheduler.submit(id, long_job(id, 1, 5, 100));
        (0..2).for_each(|_| assert!(rig.turn()));
    }
    rig
}

#[test]
fn tasks_that_come_one_by_one_merge_into_a_batch_for_each_stage() {
    for stages in [1, 2, 4] {
        let mut rig = staggered(stages);
        (0..40).for_each(|_| assert!(rig.turn()));
        assert_eq!(rig.batches().last_chunk(), Some(&[16 / stages; 20]), "{stages} stages");
        assert_eq!(rig.sent.len(), stages.max(2) - 1, "a stage would stand idle");
    }
}

#[test]
fn a_task_that_leaves_does_not_hold_up_the_next_step() {
    let mut rig = staggered(1);
    while rig.resident.len() > 1 {
        assert!(rig.turn());
        let has_steps_left = rig.scheduler.running.iter().any(Task::has_steps_left);
        assert!(!has_steps_left || rig.sent.iter().any(|work| matches!(work, Work::Decode(_))));
    }
}

#[test]
fn the_youngest_gives_way_when_tasks_outgrow_the_cache() {
    for stages in [1, 3] {
        // Each starts in one page and ends in three.
        let mut rig = Rig::new(INVARIANT, stages, 4 * PAGE_TOKENS);
        (0..5).for_each(|id| rig.scheduler.submit(id, long_job(id, 1, 40, 120)));
        (0..9).for_each(|_| assert!(rig.turn()));
        assert!(rig.resident.keys().eq(&[0, 1, 2, 3]), "nothing is reserved, and the fifth waits");
        rig.finish();
        assert_eq!(rig.admissions(0), 1);
        assert!((2..5).contains(&rig.admissions(3)), "{}", rig.admissions(3));
        assert!(rig.delivered.values().all(|updates| updates.len() == 121));
    }
}

fn two_running_tasks() -> Rig {
    let mut rig = Rig::new(REFERENCE, 2, 100);
    (0..2).for_each(|id| rig.scheduler.submit(id, job(1, 1, 4)));
    (0..2).for_each(|_| assert!(rig.turn()));
    assert_eq!(rig.resident.len(), 2);
    rig
}

#[test]
fn a_blamed_task_runs_alone_and_fails_alone_the_second_time() {
    for (blame, error) in [
        (Blame::Crash, EngineError::Poisoned("why".into())),
        (Blame::OutOfMemory, EngineError::OutOfMemory("why".into())),
    ] {
        let mut rig = two_running_tasks();
        for _ in 0..2 {
            rig.scheduler.blame(&[0], blame, "why");
            rig.interrupt();
            (0..2).for_each(|_| assert!(rig.turn()));
            assert_eq!(rig.resident.len(), 1);
        }
        rig.finish();
        assert_eq!(rig.last_update(0), &Update::Failed(error));
        assert!(matches!(rig.last_update(1), Update::Done { .. }));
    }
}

#[test]
fn a_rerun_that_differs_is_an_error_and_never_a_result() {
    let mut rig = two_running_tasks();
    rig.interrupt();
    rig.scheduler.waiting[0].job.seed = 2;
    rig.finish();
    assert_eq!(rig.last_update(0), &Update::Failed(EngineError::Diverged(1)));
}

#[test]
fn a_task_that_no_longer_fits_fails_and_blocks_nobody() {
    let mut rig = Rig::new(REFERENCE, 1, 10);
    rig.scheduler.submit(0, job(1, 2, 4));
    rig.scheduler.submit(1, job(1, 1, 4));
    rig.finish();
    assert_eq!(
        rig.last_update(0),
        &Update::Failed(EngineError::OverCapacity { tokens: 16, capacity: 10 })
    );
    assert!(matches!(rig.last_update(1), Update::Done { .. }));
}
