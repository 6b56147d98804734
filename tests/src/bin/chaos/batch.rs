//! Tasks in flight together, each read as a streaming client would.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use crynux_launch::engine::{Engine, Model, Task, TaskEvent};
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

pub struct Batch(Vec<(Arc<AtomicUsize>, JoinHandle<Answer>)>);

/// Two greedy and two sampled. The first has a long prompt, so that a fault can land in its prefill.
pub fn jobs(random: &mut Random) -> Vec<Job> {
    let draw = SamplingFilters { temperature: Some(1.2), top_p: Some(0.9), ..Default::default() };
    let job = |(length, rows, draw)| {
        let prompt = (0..length).map(|_| random.below(VOCAB) as Token).collect();
        let greedy = Job::greedy(prompt, NEW_TOKENS);
        let mut job = Job { rows, seed: random.word() >> 32, digest: true, ..greedy };
        job.sampling.draw = draw;
        job
    };
    [(400, 1, None), (30, 2, Some(draw)), (7, 1, None), (19, 1, Some(draw))].map(job).into()
}

impl Batch {
    pub fn submit(engine: &Engine, model: &Arc<Model>, jobs: &[Job]) -> Self {
        let start = |job: &Job| {
            let task = engine.submit(model, job.clone()).unwrap();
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

    pub fn answers(self) -> Vec<Answer> {
        self.0.into_iter().map(|(_, reader)| reader.join().expect("every task succeeds")).collect()
    }
}

fn read(mut task: Task, steps: &AtomicUsize) -> Answer {
    let mut streamed = Vec::new();
    loop {
        match task.next_event() {
            TaskEvent::CachedTokens(_) => continue,
            TaskEvent::Logprobs(_) | TaskEvent::Denoised(_) => {}
            TaskEvent::Tokens(tokens) => streamed.push(tokens),
            TaskEvent::Ended(outcome) => {
                let completion = outcome.unwrap_or_else(|error| panic!("a task failed: {error}"));
                let digest = completion.logits_sha256.expect("a digest was asked for");
                assert_eq!(streamed.len(), NEW_TOKENS);
                return Answer { streamed, rows: completion.rows, digest };
            }
        }
        steps.fetch_add(1, SeqCst);
    }
}
