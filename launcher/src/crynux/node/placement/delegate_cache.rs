//! What the stock worker has loaded, inferred from the tasks that it was given.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::crynux::wire::{Inference, TaskFrame, TaskKind};

/// For Python's imports and the start of tensor-parallel ranks, where a load did not include them.
const START_UP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct DelegateCache {
    model: Option<Loaded>,
    /// The base model and the settings of each pipeline that it may hold. It ignores a later
    /// task's own scheduler and dtype for as long as it keeps the pipeline.
    pipelines: BTreeSet<(String, String)>,
}

struct Loaded {
    identity: Value,
    /// The task that loaded it.
    first: Run,
    warm_seconds_per_token: Option<f64>,
    longest_warm_time: Duration,
    /// What its files were, if any of its tasks has told. Stock does not notice a change.
    files: Option<String>,
    /// Its time on the covered tasks since the last one that was not.
    covered_time: Duration,
}

#[derive(Clone, Copy)]
pub struct Run {
    pub time: Duration,
    pub tokens: usize,
    /// Whether the worker had run no task since it connected.
    pub was_empty: bool,
    /// Whether the task could have run natively.
    pub is_covered: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Observation {
    pub was_loaded: bool,
    /// Whether the result is the one that a cold worker would give.
    pub is_own_result: bool,
}

impl DelegateCache {
    fn holding(&self, task: &TaskFrame) -> Option<&Loaded> {
        self.model.as_ref().filter(|model| model.identity == identity(task))
    }

    /// `None` if it does not hold the task's model.
    pub fn covered_time(&self, task: &TaskFrame) -> Option<Duration> {
        self.holding(task).map(|model| model.covered_time)
    }

    pub fn holds_other_files(&self, task: &TaskFrame, files: &str) -> bool {
        self.holding(task).and_then(|model| model.files.as_ref()).is_some_and(|held| held != files)
    }

    /// How much longer the next task takes if the worker is unloaded. It errs on the long side.
    pub fn cold_start(&self) -> Duration {
        let Some(Loaded { first, warm_seconds_per_token, longest_warm_time, .. }) = &self.model
        else {
            return START_UP;
        };
        let warm = warm_seconds_per_token.unwrap_or(0.0) * first.tokens as f64;
        // A short answer's time is mostly its prompt's, so its rate could hide the whole load.
        let warm = Duration::from_secs_f64(warm).min(*longest_warm_time);
        let loading = first.time.saturating_sub(warm);
        if first.was_empty { loading } else { loading + START_UP }
    }

    pub fn on_success(&mut self, task: &TaskFrame, files: Option<&str>, run: Run) -> Observation {
        if run.was_empty {
            *self = Self::default();
        }
        let identity = identity(task);
        self.model.take_if(|model| model.identity != identity);
        let was_loaded = self.model.is_some();
        let (warm_seconds_per_token, longest_warm_time, covered_time) = Default::default();
        let model = self.model.get_or_insert(Loaded {
            identity,
            first: run,
            warm_seconds_per_token,
            longest_warm_time,
            files: None,
            covered_time,
        });
        model.files = model.files.take().or(files.map(String::from));
        model.covered_time =
            if run.is_covered { model.covered_time + run.time } else { Duration::ZERO };
        if was_loaded && run.tokens > 0 {
            let rate = run.time.as_secs_f64() / run.tokens as f64;
            model.warm_seconds_per_token =
                Some(model.warm_seconds_per_token.map_or(rate, |it| it.min(rate)));
            model.longest_warm_time = model.longest_warm_time.max(run.time);
        }
        match pipeline(task) {
            Some(pipeline) => {
                self.pipelines.retain(|(base, _)| *base == pipeline.0 || base.is_empty());
                self.pipelines.insert(pipeline);
            }
            None if matches!(task.kind, TaskKind::Llm(_)) => self.pipelines.clear(),
            None => {}
        }
        Observation { was_loaded, is_own_result: self.pipelines.len() <= 1 }
    }

    /// It may have got as far as loading the task's model.
    pub fn on_failure(&mut self, task: &TaskFrame) {
        self.model.take_if(|model| model.identity != identity(task));
        self.pipelines.extend(pipeline(task));
    }

    pub fn on_unknown_work(&mut self) {
        self.model = None;
        self.pipelines.insert(Default::default());
    }
}

fn arguments(task: &TaskFrame) -> Value {
    task.inference().and_then(|task| serde_json::from_str(&task.args).ok()).unwrap_or_default()
}

fn identity(task: &TaskFrame) -> Value {
    let (args, files) = (arguments(task), task.inference().map(|Inference { files, .. }| files));
    let keys = [
        "model",
        "base_model",
        "dtype",
        "quantize_bits",
        "quantization_config",
        "lora",
        "unet",
        "vae",
    ];
    json!([keys.map(|key| &args[key]), files])
}

fn pipeline(task: &TaskFrame) -> Option<(String, String)> {
    let args = matches!(task.kind, TaskKind::Images(_)).then(|| arguments(task))?;
    Some((task.model_name(), json!([args["scheduler"], args["dtype"]]).to_string()))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn llm(model: &str) -> TaskFrame {
        TaskFrame::llm("a", &json!({"model": model}).to_string(), Path::new("out"), None)
    }

    fn images(model: &str, method: &str) -> TaskFrame {
        let args = json!({"base_model": {"name": model}, "scheduler": {"method": method}});
        TaskFrame::images("a", &args.to_string(), Path::new("out"))
    }

    fn run(seconds: u64, tokens: usize, was_empty: bool) -> Run {
        Run { time: Duration::from_secs(seconds), tokens, was_empty, is_covered: false }
    }

    #[test]
    fn a_cold_start_is_the_first_tasks_time_less_what_its_tokens_take() {
        let mut cache = DelegateCache::default();
        assert!(!cache.on_success(&llm("a/b"), None, run(120, 400, true)).was_loaded);
        assert_eq!(cache.cold_start().as_secs(), 120);
        assert!(cache.on_success(&llm("a/b"), None, run(2, 1, false)).was_loaded);
        assert_eq!(cache.cold_start().as_secs(), 118);
        cache.on_success(&llm("a/b"), None, run(125, 500, false));
        cache.on_success(&llm("a/b"), None, run(2, 1, false));
        assert_eq!(cache.cold_start().as_secs(), 20);

        cache.on_success(&llm("a/c"), None, run(7, 100, false));
        assert!(cache.holding(&llm("a/c")).is_some() && cache.holding(&llm("a/b")).is_none());
        assert_eq!(cache.cold_start(), Duration::from_secs(7) + START_UP);
    }

    #[test]
    fn an_uncovered_task_starts_the_covered_time_anew() {
        let mut cache = DelegateCache::default();
        let mut after = |is_covered| {
            cache.on_success(&llm("a/b"), None, Run { is_covered, ..run(5, 1, false) });
            cache.covered_time(&llm("a/b")).unwrap().as_secs()
        };
        assert_eq!([false, true, true, false, true].map(&mut after), [0, 5, 10, 0, 5]);
        assert_eq!(cache.covered_time(&llm("a/c")), None);
    }

    #[test]
    fn an_image_from_a_pipeline_with_an_earlier_scheduler_is_not_the_tasks_own() {
        let mut cache = DelegateCache::default();
        let mut is_own = |task| cache.on_success(&task, None, run(1, 0, false)).is_own_result;
        let tasks = [("a", "dpm"), ("a", "dpm"), ("a", "lcm"), ("a", "dpm"), ("b", "lcm")];
        assert_eq!(tasks.map(|it| is_own(images(it.0, it.1))), [true, true, false, false, true]);
        assert!(is_own(llm("c")) && is_own(images("b", "dpm")));

        cache.on_failure(&images("a", "lcm"));
        assert!(!cache.on_success(&images("a", "dpm"), None, run(1, 0, false)).is_own_result);
        assert!(cache.on_success(&images("a", "dpm"), None, run(1, 0, true)).is_own_result);
        cache.on_unknown_work();
        assert!(!cache.on_success(&images("b", "dpm"), None, run(1, 0, false)).is_own_result);
    }
}
