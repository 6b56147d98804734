use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const END: Token = 0;

fn token(seed: u64, row: usize, step: usize) -> Token {
    ((seed + 1) * (row as u64 + 3) * (step as u64 + 7) % 11) as Token
}

fn job(seed: u64, rows: usize, max_new_tokens: usize) -> Job {
    Job { seed, rows, end_tokens: vec![END], ..Job::greedy(vec![1; 5], max_new_tokens) }
}

/// What a job gives when nothing else happens.
fn quiet_steps(job: &Job) -> Vec<Vec<Token>> {
    let mut steps: Vec<Vec<Token>> = Vec::new();
    let has_ended = |steps: &[Vec<Token>], row: usize| steps.iter().any(|step| step[row] == END);
    while steps.len() < job.max_new_tokens && !(0..job.rows).all(|row| has_ended(&steps, row)) {
        steps.push((0..job.rows).map(|row| token(job.seed, row, steps.len())).collect());
    }
    steps
}

/// A scheduler with ranks that check every step that they are sent.
struct Rig {
    scheduler: Scheduler,
    shape: Shape,
    sent: VecDeque<Work>,
    /// Each resident task, and how many steps it has run.
    resident: BTreeMap<TaskId, (Job, usize)>,
    delivered: BTreeMap<TaskId, Vec<Update>>,
}

impl Rig {
    fn new(pipelined: bool, token_capacity: usize) -> Self {
        let shape = Shape { pipelined, token_capacity };
        let (sent, resident, delivered) = Default::default();
        Self { scheduler: Scheduler::new(shape), shape, sent, resident, delivered }
    }

    /// Sends what can be sent, and finishes the oldest step. False if there was none.
    fn turn(&mut self) -> bool {
        self.sent.extend(std::iter::from_fn(|| self.scheduler.next_work()));
        let work = self.sent.pop_front();
        let sampled = match &work {
            Some(Work::Admit { task, job }) => {
                assert!(self.resident.insert(*task, (*job.clone(), 0)).is_none());
                let cached =
                    self.resident.values().map(|(job, _)| job.rows * job.cached_positions());
                assert!(cached.sum::<usize>() <= self.shape.token_capacity);
                Some(vec![self.sample(*task)])
            }
            Some(Work::Decode(feeds)) => Some(feeds.iter().map(|feed| self.feed(feed)).collect()),
            Some(Work::Release(task)) => {
                Some(self.resident.remove(task).map(|_| Vec::new()).unwrap())
            }
            None => None,
        };
        sampled.into_iter().for_each(|sampled| self.scheduler.stepped(sampled));
        for (id, update) in self.scheduler.take_updates() {
            self.delivered.entry(id).or_default().push(update);
        }
        work.is_some()
    }

    fn feed(&mut self, feed: &Feed) -> Sampled {
        let (job, steps) = &self.resident[&feed.task];
        assert!(*steps < job.max_new_tokens, "the cache has no room for this step");
        let last = (0..job.rows).map(|row| token(job.seed, row, steps - 1)).collect();
        assert_eq!(feed.tokens, self.shape.pipelined.then_some(last));
        self.sample(feed.task)
    }

    fn sample(&mut self, task: TaskId) -> Sampled {
        let (job, steps) = self.resident.get_mut(&task).unwrap();
        let tokens = (0..job.rows).map(|row| token(job.seed, row, *steps)).collect();
        *steps += 1;
        Sampled { task, tokens: Some(tokens), digest: Some([*steps as u8; 32]), logits: Vec::new() }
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
        1 => (0..20u64).prop_map(Happening::Cancel),
        1 => Just(Happening::Interrupt),
        12 => Just(Happening::Turn),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn every_task_gets_each_of_its_tokens_once(
        pipelined: bool,
        capacity in 30..200usize,
        history in prop::collection::vec(happening(), 0..150),
    ) {
        let mut rig = Rig::new(pipelined, capacity);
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
            let Update::Done { rows, digest, .. } = last else { panic!("{last:?}") };
            prop_assert_eq!(*digest, Some([steps.len() as u8; 32]));
            prop_assert_eq!(&rows[0], &steps.iter().map(|step| step[0]).collect::<Vec<_>>());
        }
    }
}

fn two_running_tasks() -> Rig {
    let mut rig = Rig::new(true, 100);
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
    let mut rig = Rig::new(false, 10);
    rig.scheduler.submit(0, job(1, 2, 4));
    rig.scheduler.submit(1, job(1, 1, 4));
    rig.finish();
    assert_eq!(
        rig.last_update(0),
        &Update::Failed(EngineError::OverCapacity { tokens: 16, capacity: 10 })
    );
    assert!(matches!(rig.last_update(1), Update::Done { .. }));
}
