//! One engine that faults are injected into, and what a quiet run of it looked like.

use std::path::Path;
use std::time::{Duration, Instant};

use crynux_launch::engine::Status;
use crynux_launch::planner::PlanOptions;
use crynux_launch::ranks::supervisor::Phase;
use crynux_launch::text::llm::Llm;
use crynux_protocol::description::DType;
use crynux_protocol::job::Job;
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::PAGE_TOKENS;
use crynux_tests::{CpuGroup, Mode, Process, Random, holds_within};

use crate::batch::{self, Answer, Batch};
use crate::leaks::Leaks;

/// Far above any real wait: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Group {
    pub mode: Mode,
    pub ranks: usize,
    pub numerics: Numerics,
}

pub struct Harness {
    pub group: CpuGroup,
    pub random: Random,
    /// One model opened twice. The engine loads again whenever they change places.
    models: [Llm; 2],
    jobs: Vec<Job>,
    quiet: Vec<Answer>,
    /// From submitting a batch to its first token.
    pub prefill_time: Duration,
    leaks: Leaks,
    spared: Option<usize>,
    tasks: usize,
    cached_tokens: usize,
}

impl Harness {
    pub fn start(
        folder: &Path,
        Group { mode, ranks, numerics }: Group,
        step_timeout: Duration,
        mut random: Random,
    ) -> Self {
        let group = CpuGroup::start(ranks, mode, step_timeout);
        let open = |plan| group.open_with(&folder.to_string_lossy(), DType::Float32, plan);
        let plain = PlanOptions { numerics: Some(numerics), ..Default::default() };
        let (plan, jobs) = match numerics {
            Numerics::Reference => (plain.clone(), batch::unrelated_jobs(&mut random)),
            Numerics::Invariant => {
                let (chunk_tokens, cache_tokens) = (Some(PAGE_TOKENS), Some(8 * PAGE_TOKENS));
                let tight = PlanOptions { chunk_tokens, cache_tokens, ..plain.clone() };
                (tight, batch::jobs_with_shared_prefixes(&mut random))
            }
        };
        let models = [(); 2].map(|()| open(plan.clone()));
        let uncached = open(PlanOptions { no_prefix_cache: true, ..plain });
        let alone = |job: &Job| {
            Batch::submit(&group.engine, &uncached.model, std::slice::from_ref(job)).finish()
        };
        let quiet = jobs.iter().flat_map(alone).map(|task| task.answer).collect();
        let mut harness = Self {
            group,
            random,
            models,
            jobs,
            quiet,
            prefill_time: Duration::ZERO,
            leaks: Leaks::default(),
            spared: None,
            tasks: 0,
            cached_tokens: 0,
        };
        // The load must not count as part of the prefill.
        harness.check(harness.submit());
        let (submitted, batch) = (Instant::now(), harness.submit());
        harness.wait_until("the first token", || batch.has_tokens());
        harness.prefill_time = submitted.elapsed();
        harness.check(batch);
        assert_eq!(harness.group.status().restarts, 0, "the quiet run was not quiet");
        harness.leaks = Leaks::new(&harness.processes());
        harness
    }

    pub fn submit(&self) -> Batch {
        Batch::submit(&self.group.engine, &self.models[0].model, &self.jobs)
    }

    /// The next batch makes every rank load its shard again.
    pub fn swap_models(&mut self) {
        self.models.swap(0, 1);
    }

    pub fn spare_a_rank(&mut self) {
        let ranks = self.group.ranks().len();
        self.spared.get_or_insert_with(|| self.random.below(ranks));
    }

    /// Two different ranks.
    pub fn pick_victims(&mut self) -> [usize; 2] {
        let ranks = (0..self.group.ranks().len()).filter(|&rank| Some(rank) != self.spared);
        let victims = self.random.shuffled(ranks);
        [victims[0], victims[1]]
    }

    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        // Some moments are over in a millisecond, but they are all near the start of a wait.
        let held =
            holds_within(Duration::from_millis(200), Duration::from_micros(50), &mut condition)
                || holds_within(DEADLINE, Duration::from_millis(1), condition);
        assert!(held, "gave up waiting for {what}, in phase {:?}", self.group.status().phase);
    }

    /// Waits for a batch, and compares it with the quiet run.
    pub fn check(&mut self, batch: Batch) {
        self.wait_until("the tasks to end", || batch.has_ended());
        let finished = batch.finish();
        self.cached_tokens += finished.iter().map(|task| task.cached_tokens).sum::<usize>();
        let answers = Vec::from_iter(finished.into_iter().map(|task| task.answer));
        assert_eq!(answers, self.quiet, "the bytes differ from the quiet run's");
        assert_eq!(self.group.status().phase, Phase::Serving);
        self.tasks += self.jobs.len();
    }

    pub fn check_leaks(&mut self) {
        self.leaks.check(&self.processes());
    }

    /// Returns a summary.
    pub fn finish(mut self) -> String {
        self.check(self.submit());
        self.check_leaks();
        let Status { restarts, preemptions, cache, .. } = self.group.status();
        let Self { tasks, cached_tokens, leaks, .. } = self;
        let mut summary = format!("{restarts} restarts, {tasks} tasks equal to the quiet run");
        if cache.is_some() {
            summary += &format!(", {cached_tokens} cached tokens, {preemptions} preemptions");
            assert!(cached_tokens > 0 && preemptions > 0, "the cache was not exercised: {summary}");
        }
        format!("{summary}\n{leaks}")
    }

    fn processes(&self) -> Vec<Process> {
        [Process::current()].into_iter().chain(self.group.ranks()).collect()
    }
}
