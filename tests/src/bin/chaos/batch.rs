//! Tasks in flight together, each read as a streaming client would.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use crynux_launch::engine::{Engine, Model, Request, Task, TaskEvent};
use crynux_protocol::job::{Job, SamplingFilters, Token};
use crynux_tests::Random;

use crate::model::VOCAB;

pub const NEW_TOKENS: usize = 24;

/// All that must equal a quiet run's.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    streamed: Vec<Vec<Token>>,
    rows: Vec<Vec<Token>>,
    digest: [u8; 32],
}

pub struct Batch(Vec<(Arc<AtomicUsize>, JoinHandle<Finished>)>);

pub struct Finished {
    pub answer: Answer,
    pub cached_tokens: usize,
}

/// Two greedy and two sampled. The first has a long prompt, so that a fault can land in its prefill.
pub fn unrelated_jobs(random: &mut Random) -> Vec<Job> {
    let shapes = [(400, 1, false), (30, 2, true), (7, 1, false), (19, 1, true)];
    shapes.map(|(length, rows, samples)| job(tokens(random, length), rows, samples, random)).into()
}

/// The same, with prompts that start alike. The first three fill eight pages, and each needs
/// another before it ends.
pub fn jobs_with_shared_prefixes(random: &mut Random) -> Vec<Job> {
    let prefix = tokens(random, 320);
    let shapes = [(320, 50, 1, false), (320, 55, 1, true), (320, 60, 1, false), (256, 50, 2, true)];
    let job = |(shared, own, rows, samples)| {
        job([&prefix[..shared], &tokens(random, own)].concat(), rows, samples, random)
    };
    shapes.map(job).into()
}

fn tokens(random: &mut Random, count: usize) -> Vec<Token> {
    (0..count).map(|_| random.below(VOCAB) as Token).collect()
}

fn job(prompt: Vec<Token>, rows: usize, samples: bool, random: &mut Random) -> Job {
    let draw = SamplingFilters { temperature: Some(1.2), top_p: Some(0.9), ..Default::default() };
    let greedy = Job::greedy(prompt, NEW_TOKENS);
    let mut job = Job { rows, seed: random.word() >> 32, digest: true, ..greedy };
    job.sampling.draw = samples.then_some(draw);
    job
}

impl Batch {
    /// Each batch has its own salt, so that it has a prefill for a fault to land in, and evicts
    /// what the last one cached.
    pub fn submit(engine: &Engine, model: &Arc<Model>, jobs: &[Job]) -> Self {
        static BATCHES: AtomicUsize = AtomicUsize::new(0);
        let salt = BATCHES.fetch_add(1, SeqCst).to_string();
        let start = |job: &Job| {
            let request = Request { cache_salt: Some(salt.clone()), ..job.clone().into() };
            let task = engine.submit(model, request).unwrap();
            let steps = Arc::new(AtomicUsize::new(0));
            (steps.clone(), thread::spawn(move || read(task, &steps)))
        };
        Self(jobs.iter().map(start).collect())
    }

    /// How many steps the slowest task has streamed.
    pub fn least_steps(&self) -> usize {
        self.0.iter().map(|(steps, _)| steps.load(SeqCst)).min().unwrap_or(0)
    }

    pub fn has_tokens(&self) -> bool {
        self.0.iter().any(|(steps, _)| steps.load(SeqCst) > 0)
    }

    pub fn has_ended(&self) -> bool {
        self.0.iter().all(|(_, reader)| reader.is_finished())
    }

    pub fn finish(self) -> Vec<Finished> {
        self.0.into_iter().map(|(_, reader)| reader.join().expect("every task succeeds")).collect()
    }
}

fn read(mut task: Task, steps: &AtomicUsize) -> Finished {
    let mut streamed = Vec::new();
    loop {
        match task.next_event() {
            TaskEvent::CachedTokens(_) | TaskEvent::Drafts(_) => continue,
            TaskEvent::Logprobs(_) | TaskEvent::Denoised(_) => {}
            TaskEvent::Tokens(tokens) => streamed.push(tokens),
            TaskEvent::Ended(outcome) => {
                let completion = outcome.unwrap_or_else(|error| panic!("a task failed: {error}"));
                let digest = completion.logits_sha256.expect("a digest was asked for");
                assert_eq!(streamed.len(), NEW_TOKENS);
                let answer = Answer { streamed, rows: completion.rows, digest };
                return Finished { answer, cached_tokens: completion.cached_tokens };
            }
        }
        steps.fetch_add(1, SeqCst);
    }
}
