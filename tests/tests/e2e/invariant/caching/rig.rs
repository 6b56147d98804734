//! Runs jobs together on real ranks, and keeps all that a client could see of them.

use std::path::Path;
use std::time::Duration;

use crynux_launch::engine::{DraftCounts, Finish, Request, Task, TaskEvent};
use crynux_launch::planner::PlanOptions;
use crynux_launch::text::llm::Llm;
use crynux_protocol::description::DType;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::Logprobs;
use crynux_tests::{CpuGroup, Mode};

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub rows: Vec<Vec<Token>>,
    pub finish: Finish,
    streamed: Vec<Vec<Token>>,
    logprobs: Vec<Vec<Logprobs>>,
    digest: [u8; 32],
}

/// How a task came by its answer.
#[derive(Debug)]
pub struct Counts {
    cached_tokens: usize,
    pub drafts: DraftCounts,
}

/// Jobs, and what each gives alone on one rank, in one chunk and without a prefix cache.
pub struct Expected {
    pub jobs: Vec<Job>,
    pub answers: Vec<Answer>,
}

/// A model on a group, which loads it only once its first jobs are all queued. Linear attention
/// then has a snapshot wherever their prompts part.
pub struct Rig<'a> {
    group: &'a CpuGroup,
    pub llm: Llm,
    /// For failure messages.
    pub name: String,
}

pub fn group(ranks: usize, mode: Mode) -> CpuGroup {
    CpuGroup::start(ranks, mode, Duration::from_secs(300))
}

impl Expected {
    fn requests(&self) -> Vec<Request> {
        self.jobs.iter().cloned().map(Request::from).collect()
    }
}

impl<'a> Rig<'a> {
    pub fn new(group: &'a CpuGroup, model: &Path, plan: PlanOptions) -> Self {
        let plan = PlanOptions { numerics: Some(Numerics::Invariant), context: Some(512), ..plan };
        let open = || group.open_with(model.to_str().unwrap(), DType::BFloat16, plan.clone());
        // A rank must have started before it can be frozen.
        if group.ranks().is_empty() {
            group.engine.submit(&open().model, Job::greedy(vec![0], 1)).unwrap().wait().unwrap();
        }
        let llm = open();
        let plan = llm.model.plan();
        let name = format!("{}, {:?} on {}", model.display(), plan.mode, plan.world_size());
        Self { group, llm, name }
    }

    pub fn cold(group: &'a CpuGroup, model: &Path, plan: PlanOptions) -> Self {
        Self::new(
            group,
            model,
            PlanOptions { no_prefix_cache: true, chunk_tokens: Some(512), ..plan },
        )
    }

    /// Call it on a [cold](Self::cold) rig.
    pub fn expect(&self, jobs: Vec<Job>) -> Expected {
        Expected { answers: jobs.iter().map(|job| self.alone(job.clone().into())).collect(), jobs }
    }

    /// Call it on a [cold](Self::cold) rig.
    pub fn alone(&self, request: Request) -> Answer {
        let (answer, counts) = read(self.submit(request));
        assert_eq!(counts.cached_tokens, 0, "{}", self.name);
        answer
    }

    /// Runs the jobs together, and compares their answers. Returns each one's cached tokens.
    #[track_caller]
    pub fn check(&self, expected: &Expected) -> Vec<usize> {
        let counts = self.check_requests(expected.requests(), &expected.answers);
        counts.iter().map(|it| it.cached_tokens).collect()
    }

    /// The same, and the last rank is killed when the last job has so many tokens.
    #[track_caller]
    pub fn check_with_a_kill(&self, expected: &Expected, after_tokens: usize) {
        self.check_requests_with_a_kill(expected.requests(), &expected.answers, after_tokens);
    }

    #[track_caller]
    pub fn check_requests_with_a_kill(
        &self,
        mut requests: Vec<Request>,
        expected: &[Answer],
        after_tokens: usize,
    ) -> Vec<Counts> {
        let (victim, restarts) = (self.group.ranks().pop().unwrap(), self.group.status().restarts);
        let mut tokens = 0;
        // This runs on the engine's thread, so no further step is sent before the signal is.
        requests.last_mut().unwrap().stop_condition = Some(Box::new(move |_| {
            tokens += 1;
            if tokens == after_tokens {
                victim.signal(libc::SIGKILL);
            }
            false
        }));
        let counts = self.check_requests(requests, expected);
        assert_eq!(self.group.status().restarts, restarts + 1, "{}", self.name);
        counts
    }

    pub fn preemptions(&self) -> u64 {
        self.group.status().preemptions
    }

    #[track_caller]
    pub fn check_requests(&self, requests: Vec<Request>, expected: &[Answer]) -> Vec<Counts> {
        // No task gets far before the last is queued, however slow this thread is.
        let ranks = self.group.ranks();
        ranks.iter().for_each(|rank| rank.freeze());
        let tasks = Vec::from_iter(requests.into_iter().map(|request| self.submit(request)));
        ranks.iter().for_each(|rank| rank.signal(libc::SIGCONT));

        let (answers, counts): (Vec<_>, Vec<_>) = tasks.into_iter().map(read).unzip();
        for (index, (answer, cold)) in answers.iter().zip(expected).enumerate() {
            assert_eq!(answer, cold, "job {index} of {}, with {counts:?}", self.name);
        }
        counts
    }

    fn submit(&self, request: Request) -> Task {
        self.group.engine.submit(&self.llm.model, request).unwrap()
    }
}

fn read(mut task: Task) -> (Answer, Counts) {
    let (mut streamed, mut logprobs) = (Vec::new(), Vec::new());
    loop {
        match task.next_event() {
            TaskEvent::Tokens(tokens) => streamed.push(tokens),
            TaskEvent::Logprobs(step) => logprobs.push(step),
            TaskEvent::CachedTokens(_) | TaskEvent::Drafts(_) | TaskEvent::Denoised(_) => {}
            TaskEvent::Ended(outcome) => {
                let completion = outcome.unwrap();
                let (rows, finish) = (completion.rows, completion.finish);
                let digest = completion.logits_sha256.unwrap();
                let answer = Answer { rows, finish, streamed, logprobs, digest };
                let (cached_tokens, drafts) = (completion.cached_tokens, completion.drafts);
                return (answer, Counts { cached_tokens, drafts });
            }
        }
    }
}
