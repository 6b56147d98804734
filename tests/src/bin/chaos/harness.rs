//! One engine that faults are injected into, and what a quiet run of it looked like.

use std::path::Path;
use std::time::{Duration, Instant};

use crynux_launch::ranks::supervisor::Phase;
use crynux_launch::text::llm::Llm;
use crynux_protocol::job::Job;
use crynux_tests::{CpuGroup, Mode, Process, Random, holds_within};

use crate::batch::{self, Answer, Batch};
use crate::leaks::Leaks;

/// Far above any real wait: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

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
}

impl Harness {
    pub fn start(
        folder: &Path,
        mode: Mode,
        ranks: usize,
        step_timeout: Duration,
        mut random: Random,
    ) -> Self {
        let group = CpuGroup::start(ranks, mode, step_timeout);
        let models = [(); 2].map(|()| group.open(&folder.to_string_lossy()));
        let jobs = batch::jobs(&mut random);
        let alone = |job: &Job| {
            Batch::submit(&group.engine, &models[0].model, std::slice::from_ref(job)).answers()
        };
        let quiet = jobs.iter().flat_map(alone).collect();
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
        };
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
        assert_eq!(batch.answers(), self.quiet, "the bytes differ from the quiet run's");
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
        let restarts = self.group.status().restarts;
        format!("{restarts} restarts, {} tasks equal to the quiet run\n{}", self.tasks, self.leaks)
    }

    fn processes(&self) -> Vec<Process> {
        [Process::current()].into_iter().chain(self.group.ranks()).collect()
    }
}
