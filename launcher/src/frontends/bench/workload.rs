//! The tasks that a benchmark runs, and how they are timed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::step::MAX_RUNNING_TASKS;
use serde::Serialize;

use super::{BenchError, median};
use crate::engine::{Completion, Engine, EngineError, Model, Request, SchedulerLimits, Task};
use crate::util::digests::hex;

#[derive(clap::Args, Clone, Copy, Debug, Serialize)]
pub struct Workload {
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub prompt_tokens: u32,

    /// How many tokens each task generates
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(2..=1 << 22))]
    pub new_tokens: u32,

    /// How many tasks run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=MAX_RUNNING_TASKS as i64))]
    pub tasks: u32,

    /// How many timed runs the median is taken of, after one to warm up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub runs: u32,
}

pub struct Timing {
    pub prefill_ms: f64,
    pub tokens_per_s: f64,
}

impl Timing {
    pub(super) fn of(tasks: &[Completion]) -> Result<Self, BenchError> {
        let mut by_replica = BTreeMap::<_, Vec<_>>::new();
        for task in tasks {
            by_replica.entry(task.status.replica).or_default().push(task.token_times.clone());
        }
        let rate: Option<_> = by_replica.values().map(|arrivals| steady_rate(arrivals)).sum();
        let tokens_per_s = rate.ok_or(BenchError::NoOverlap)?;
        Ok(Self { prefill_ms: tasks[0].prefill_ms(), tokens_per_s })
    }

    pub(super) fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(runs.iter().map(figure).collect());
        Self { prefill_ms: of(|run| run.prefill_ms), tokens_per_s: of(|run| run.tokens_per_s) }
    }
}

impl Workload {
    /// Refuses tasks that would be cut short, or would not fit the KV cache together.
    pub fn check(self, model: &Model) -> Result<(), BenchError> {
        let (prompt, new) = (self.prompt_tokens as usize, self.new_tokens as usize);
        let (context, scheduler) = (model.plan().context, SchedulerLimits::from(model.plan()));
        if prompt + new - 1 > context {
            return Err(BenchError::ExceedsContext { prompt, new, context });
        }
        if self.tasks as usize > scheduler.max_tasks() {
            return Err(BenchError::TooManyTasks {
                tasks: self.tasks,
                most: scheduler.max_tasks(),
            });
        }
        let fit =
            scheduler.kv_cache.check(&self.job(model, 0), prompt + new - 1, self.tasks as usize);
        fit.map_err(|error| match error {
            EngineError::OverCapacity { tokens, capacity } => {
                BenchError::ExceedsKvCache { tasks: self.tasks, tokens, capacity }
            }
            EngineError::TooManyStates { capacity: most, .. } => {
                BenchError::TooManyTasks { tasks: self.tasks, most }
            }
            other => other.into(),
        })
    }

    pub(super) fn job(self, model: &Model, task: u32) -> Job {
        let vocab = model.description().vocab as u64;
        let spread = |index: u32| ((u64::from(index) * 7919 + u64::from(task)) % vocab) as Token;
        Job::greedy((0..self.prompt_tokens).map(spread).collect(), self.new_tokens as usize)
    }

    /// The hash of the logits of the first task, with so many new tokens. Reading logits slows a
    /// task, so it is not timed.
    pub fn digest(
        self,
        engine: &Engine,
        model: &Arc<Model>,
        tokens: usize,
    ) -> Result<String, BenchError> {
        let job = Job { digest: true, max_new_tokens: tokens, ..self.job(model, 0) };
        let digest = engine.submit(model, job)?.wait()?.logits_sha256;
        Ok(hex(&digest.ok_or_else(|| EngineError::Refused("the ranks gave no digest".into()))?))
    }

    pub(super) fn run(self, engine: &Engine, model: &Arc<Model>) -> Result<Timing, BenchError> {
        Timing::of(&self.complete(engine, model, None)?)
    }

    /// The medians of the timed runs, after one to warm up.
    pub(super) fn median_run(
        self,
        engine: &Engine,
        model: &Arc<Model>,
    ) -> Result<Timing, BenchError> {
        self.run(engine, model)?;
        self.median_of_warm_runs(engine, model)
    }

    pub(super) fn median_of_warm_runs(
        self,
        engine: &Engine,
        model: &Arc<Model>,
    ) -> Result<Timing, BenchError> {
        let runs = (0..self.runs).map(|_| self.run(engine, model));
        Ok(Timing::median(&runs.collect::<Result<Vec<_>, _>>()?))
    }

    /// Prompt tokens a second in a stream of prefills, timed from the end of the first round,
    /// which fills a device map's stages.
    pub(super) fn prefill_rate(
        self,
        engine: &Engine,
        model: &Arc<Model>,
    ) -> Result<f64, BenchError> {
        let stream = Self { tasks: self.tasks * (self.runs + 1), new_tokens: 1, ..self };
        let done = stream.complete(engine, model, None)?;
        let mut ends: Vec<_> = done.iter().map(|task| task.token_times[0]).collect();
        ends.sort();
        let seconds = (ends[ends.len() - 1] - ends[self.tasks as usize - 1]).as_secs_f64();
        Ok(f64::from(self.tasks * self.runs) * f64::from(self.prompt_tokens) / seconds)
    }

    /// `scripts` has each task's scripted drafts.
    pub(super) fn complete(
        self,
        engine: &Engine,
        model: &Arc<Model>,
        scripts: Option<&[Vec<Token>]>,
    ) -> Result<Vec<Completion>, BenchError> {
        // A prompt that came from the prefix cache would time no prefill.
        static SUBMITTED: AtomicU64 = AtomicU64::new(0);
        let salt = || Some(SUBMITTED.fetch_add(1, Ordering::Relaxed).to_string());
        self.submit_and_wait(engine, model, scripts, salt)
    }

    /// The same for a run that is not timed, whose prompts may come from the prefix cache.
    pub(super) fn complete_cached(
        self,
        engine: &Engine,
        model: &Arc<Model>,
        scripts: Option<&[Vec<Token>]>,
    ) -> Result<Vec<Completion>, BenchError> {
        self.submit_and_wait(engine, model, scripts, || None)
    }

    fn submit_and_wait(
        self,
        engine: &Engine,
        model: &Arc<Model>,
        scripts: Option<&[Vec<Token>]>,
        cache_salt: impl Fn() -> Option<String>,
    ) -> Result<Vec<Completion>, BenchError> {
        let jobs: Vec<_> = (0..self.tasks).map(|task| self.job(model, task)).collect();
        let requests = jobs.into_iter().enumerate().map(|(task, job)| Request {
            cache_salt: cache_salt(),
            stalls_streams: true,
            scripted_drafts: scripts.map(|scripts| scripts[task].clone()),
            ..job.into()
        });
        let tasks = requests.map(|request| engine.submit(model, request));
        let tasks = tasks.collect::<Result<Vec<_>, _>>()?;
        Ok(tasks.into_iter().map(Task::wait).collect::<Result<_, _>>()?)
    }
}

/// The sum of the tasks' rates while all of them were decoding.
fn steady_rate(tasks: &[Vec<Instant>]) -> Option<f64> {
    let start = tasks.iter().filter_map(|arrivals| arrivals.first()).max()?;
    let end = tasks.iter().filter_map(|arrivals| arrivals.last()).min()?;
    let rate = |arrivals: &Vec<Instant>| {
        let steady: Vec<_> = arrivals.iter().filter(|time| (start..=end).contains(time)).collect();
        let seconds = (**steady.last()? - *steady[0]).as_secs_f64();
        // All the tokens of the first pass came before those seconds.
        let tokens = steady.iter().filter(|&&time| time > steady[0]).count();
        (seconds > 0.0).then(|| tokens as f64 / seconds)
    };
    tasks.iter().map(rate).sum()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_time_when_all_tasks_decode_counts() {
        let start = Instant::now();
        let at =
            |seconds: &[u64]| seconds.iter().map(|&s| start + Duration::from_secs(s)).collect();
        // Each runs twice as fast while the other is not there.
        let (early, late) = (at(&[0, 1, 2, 6, 8, 10]), at(&[4, 6, 8, 10, 11, 12]));
        assert_eq!(steady_rate(&[early, late]), Some(1.0));
        assert_eq!(steady_rate(&[at(&[0, 1, 2])]), Some(1.0));
        assert_eq!(steady_rate(&[at(&[0, 1, 1, 1, 2, 2, 2]), at(&[1, 2])]), Some(4.0));
        assert_eq!(steady_rate(&[at(&[0, 1]), at(&[2, 3])]), None);
    }
}
