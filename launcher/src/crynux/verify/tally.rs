//! Counts the tokens on which replays of real tasks have agreed with the stock worker.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Conditions, Features};

const MAX_TASKS: usize = 128;
const MAX_RESULTS: usize = 16;
/// Tasks choose some of the names.
const MAX_FEATURES: usize = 256;

/// What a task counts for, if its result is the stock worker's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agreement {
    /// A hash of all that decides the task's result.
    pub task: String,
    /// The start of its result's hash.
    pub result: String,
    /// How many tokens it generated.
    pub tokens: usize,
    pub features: Features,
}

/// How long the same tasks took on each side, with the model already loaded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    pub stock_seconds: f64,
    pub native_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub(super) conditions: Conditions,
    all: Count,
    features: BTreeMap<String, Count>,
    /// The latest tasks that were counted.
    tasks: Vec<String>,
    #[serde(flatten)]
    timing: Timing,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Count {
    tokens: usize,
    /// The latest results that were counted. Tasks that differ in a setting of no effect share one.
    results: Vec<String>,
}

impl Count {
    fn add(&mut self, result: &String, tokens: usize) {
        if !self.results.contains(result) {
            self.tokens += tokens;
            self.results.push(result.clone());
            self.results.drain(..self.results.len().saturating_sub(MAX_RESULTS));
        }
    }
}

impl Agreement {
    /// For a task that has not run yet.
    pub fn new(task: String, features: Features) -> Self {
        Self { task, result: String::new(), tokens: 0, features }
    }

    /// An image counts for as much as one feature needs.
    pub fn tokens_of_images(images: usize, needed_tokens: usize) -> usize {
        images * needed_per_feature(needed_tokens)
    }
}

impl Tally {
    pub(super) fn new(conditions: Conditions) -> Self {
        let (all, features, tasks, timing) = Default::default();
        Self { conditions, all, features, tasks, timing }
    }

    pub fn tokens(&self) -> usize {
        self.all.tokens
    }

    /// How many times as fast as the stock worker we were.
    pub fn speed_up(&self) -> Option<f64> {
        let Timing { stock_seconds, native_seconds } = self.timing;
        (native_seconds > 0.0).then(|| stock_seconds / native_seconds)
    }

    pub(super) fn add_timing(&mut self, timing: Timing) {
        self.timing.stock_seconds += timing.stock_seconds;
        self.timing.native_seconds += timing.native_seconds;
    }

    pub(super) fn has_task(&self, task: &Agreement) -> bool {
        self.tasks.contains(&task.task)
    }

    pub(super) fn count(&mut self, task: &Agreement, needed_tokens: usize) {
        if self.has_task(task) {
            return;
        }
        // A long answer may be a loop, in which no small error changes a token.
        let tokens = task.tokens.min(needed_tokens.div_ceil(2));
        self.all.add(&task.result, tokens);
        for name in task.features.names() {
            if self.features.len() < MAX_FEATURES || self.features.contains_key(name) {
                self.features.entry(name.into()).or_default().add(&task.result, tokens);
            }
        }
        self.tasks.push(task.task.clone());
        self.tasks.drain(..self.tasks.len().saturating_sub(MAX_TASKS));
    }

    pub(super) fn passed_features(&self, needed_tokens: usize) -> Features {
        let has_enough =
            |(_, count): &(_, &Count)| count.tokens >= needed_per_feature(needed_tokens);
        self.features.iter().filter(has_enough).map(|(name, _)| name.as_str()).collect()
    }
}

/// Every task tests the model's arithmetic, which is where a difference can stay hidden longest.
fn needed_per_feature(needed_tokens: usize) -> usize {
    needed_tokens.div_ceil(4)
}
