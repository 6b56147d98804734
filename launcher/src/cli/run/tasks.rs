//! `run --task`: runs Crynux tasks and writes their results.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::args::{Args, log_plan};
use super::logits::enable_recording;
use super::outputs::{prepare_for_images, result_path, task_folder, warn_of_other_images};
use super::report::FinishedTask;
use super::stale_outputs::StaleOutputs;
use super::trace::Trace;
use crate::cli::coordinator::Coordinator;
use crate::cli::exit::Failure;
use crate::cli::options::print;
use crate::cli::progress;
use crate::crynux::task::image_task::{ImageTask, image_path};
use crate::crynux::task::{
    LlmTask, MAX_TASK_BYTES, ModelKey, RunError, RunningLlmTask, StockLlm, TaskError, Usage,
};
use crate::crynux::verify::check_libraries;
use crate::devices::{DeviceKind, Machine};
use crate::engine::{Engine, EngineError};
use crate::imagegen::{ImageModel, ImageRequest, RunningImageTask};
use crate::planner::PlanOptions;
use crate::util::atomic_file::write_atomically;
use crate::util::text_file;

/// Runs every task, even if some fail, unless that would cost earlier results.
pub fn run(args: &Args, coordinator: &Coordinator) -> Result<Vec<FinishedTask>> {
    let plan = args.shared.plan.for_tasks()?;
    let devices = coordinator.discover_devices(args.replicas).map_err(TaskError::execution)?;
    let devices = devices.with_measured_links(&plan, &args.shared.engine);
    if !devices.machine.is_cuda() && args.shared.devices.device == DeviceKind::Auto {
        tracing::warn!(
            "no GPU is available, and the CPU gives different results from a Crynux node's cards; \
             --device cuda makes this an error"
        );
    }
    let tasks: Vec<_> = args.task.iter().map(|path| read(args, path)).collect();
    let is_images = |&index: &usize| matches!(tasks[index], Ok(AnyTask::Images(_)));
    let mut stale = StaleOutputs::find(args, &Vec::from_iter((0..tasks.len()).filter(is_images)));
    let at_risk = file_at_risk(args, &tasks, &stale);
    let tasks = abort_if_files_at_risk(args, at_risk.as_deref(), tasks)?;

    let ((engine, trace), machine) = (Trace::start_engine(args, &devices)?, devices.machine);
    let mut batch =
        Batch { args, plan, machine, engine, models: HashMap::new(), image_models: Vec::new() };
    let started = tasks.into_iter().enumerate().map(|(index, task)| batch.start(index, &task?));
    let started = abort_if_files_at_risk(args, at_risk.as_deref(), started)?;
    if started.iter().any(Result::is_ok) {
        trace.keep()?;
    }

    let (mut finished, mut failures) = (Vec::new(), Vec::new());
    for (started, path) in started.into_iter().zip(&args.task) {
        match started.and_then(|started| started.finish(args, &mut stale)) {
            Ok(task) => finished.push(task),
            Err(error) if args.task.len() == 1 => return Err(error),
            Err(error) => failures.push(error.context(path.display().to_string())),
        }
    }
    // The last one sets the exit code, and a fault of the machine takes precedence over a bad task.
    failures.sort_by_key(|error| error.downcast_ref::<Failure>().map(|failure| failure.code));
    let Some(last) = failures.pop() else { return Ok(finished) };
    failures.iter().for_each(|error| tracing::error!("{error:#}"));
    Err(last.context(format!("{} of {} tasks failed", failures.len() + 1, args.task.len())))
}

/// One of the files that a result would replace or remove.
fn file_at_risk(args: &Args, tasks: &[Result<AnyTask>], stale: &StaleOutputs) -> Option<PathBuf> {
    let results = tasks.iter().enumerate().flat_map(|(index, task)| match task {
        Ok(AnyTask::Images(task)) => {
            let folder = task_folder(args, index);
            (0..task.images).map(|image| image_path(&folder, image)).collect()
        }
        _ => Vec::from_iter(result_path(args, index)),
    });
    let mut replaced = results.chain(args.trace.trace.clone());
    stale.first().map(PathBuf::from).or_else(|| replaced.find(|path| path.is_file()))
}

/// A refused task stops the others only if their results would cost the user a file.
fn abort_if_files_at_risk<T>(
    args: &Args,
    at_risk: Option<&Path>,
    tasks: impl IntoIterator<Item = Result<T>>,
) -> Result<Vec<Result<T>>> {
    let check = |(task, path): (Result<T>, &PathBuf)| match (task, at_risk) {
        (Err(error), Some(file)) if args.task.len() > 1 => {
            let kept = format!("no result was written, so that {} is kept", file.display());
            Err(error.context(path.display().to_string()).context(kept))
        }
        (task, _) => Ok(task),
    };
    tasks.into_iter().zip(&args.task).map(check).collect()
}

enum AnyTask {
    Text(Box<LlmTask>),
    Images(Box<ImageRequest>),
}

/// Names the ignored keys at once, since a misspelt one may be why the task then fails.
fn read(args: &Args, path: &Path) -> Result<AnyTask> {
    let json = text_file::read_argument(path, MAX_TASK_BYTES).map_err(|error| {
        TaskError::execution(format_args!("cannot read the task {}: {error}", path.display()))
    })?;
    let file = if args.task.len() > 1 { format!("{}: ", path.display()) } else { String::new() };
    let mut warn = |key: String| {
        let key = key.escape_debug();
        tracing::warn!("{file}{key} has no effect on the stock worker, and so has none here");
    };
    if !ImageTask::detect(&json) {
        return Ok(AnyTask::Text(LlmTask::parse_reporting_ignored(&json, &mut warn)?.into()));
    }
    ImageTask::check_release(&json)?;
    let task = ImageTask::parse(&json)?;
    task.unknown_keys.into_iter().chain(task.ignored_fields).for_each(warn);
    Ok(AnyTask::Images(task.request.into()))
}

struct Batch<'a> {
    args: &'a Args,
    plan: PlanOptions,
    machine: Machine,
    engine: Engine,
    models: HashMap<ModelKey, Rc<StockLlm>>,
    image_models: Vec<ImageModel>,
}

enum RunningTask {
    /// With no path the result goes to stdout.
    Text {
        running: Box<RunningLlmTask>,
        path: Option<PathBuf>,
    },
    Images {
        running: RunningImageTask,
        folder: PathBuf,
    },
}

impl Batch<'_> {
    fn start(&mut self, index: usize, task: &AnyTask) -> Result<RunningTask> {
        Ok(match task {
            AnyTask::Text(task) => {
                let running = self.start_text(task)?.into();
                RunningTask::Text { running, path: result_path(self.args, index) }
            }
            AnyTask::Images(task) => {
                let folder = prepare_for_images(self.args, index, task.images)?;
                RunningTask::Images { running: self.start_images(task)?, folder }
            }
        })
    }

    fn start_images(&mut self, request: &ImageRequest) -> Result<RunningImageTask> {
        let Args { logits, digest, shared, .. } = self.args;
        ensure!(
            logits.is_none() && !digest,
            "an image task has no logits; --latents keeps its latents"
        );
        self.plan.check_for_images()?;
        let known = self.image_models.iter().position(|it| it.config.spec == request.spec);
        if known.is_none() {
            self.image_models.push(
                ImageModel::for_request(request, &self.machine, &self.plan, &shared.hub)
                    .map_err(TaskError::from)?,
            );
        }
        let image_model = &self.image_models[known.unwrap_or(self.image_models.len() - 1)];
        self.engine.preload(&image_model.model);
        let prepared = image_model.prepare(request).map_err(TaskError::from)?;
        let running = prepared.submit(&self.engine).map_err(task_failure)?;
        if known.is_none() {
            log_plan(&image_model.model, &self.machine);
        }
        Ok(running)
    }

    fn start_text(&mut self, task: &LlmTask) -> Result<RunningLlmTask> {
        ensure!(
            self.args.latents.is_none(),
            "an LLM task has no latents; --logits keeps its logits"
        );
        let shared = &self.args.shared;
        let (llm, is_new) = match self.models.entry(task.model_key()) {
            Entry::Occupied(known) => (known.get().clone(), false),
            Entry::Vacant(new) => {
                check_libraries(new.key(), &self.machine, &shared.engine)?;
                let llm = StockLlm::open(new.key(), &self.machine, &self.plan, &shared.hub);
                (new.insert(Rc::new(llm.map_err(TaskError::from)?)).clone(), true)
            }
        };
        self.engine.preload(&llm.base.model);
        let mut prepared = llm.prepare_for_queue(task)?;
        enable_recording(self.args, &mut prepared.request.job, &llm.base.model)?;
        let running = llm.submit(&self.engine, prepared).map_err(Failure::from)?;
        // Whoever chooses other numerics does not expect the stock worker's bytes.
        if llm.base.model.plan().numerics.matches_transformers()
            && let Some(reason) = llm.differs_from_stock(task)
        {
            tracing::warn!("{reason}");
        }
        if is_new {
            log_plan(&llm.base.model, &self.machine);
        }
        Ok(running)
    }
}

impl RunningTask {
    fn finish(self, args: &Args, stale: &mut StaleOutputs) -> Result<FinishedTask> {
        match self {
            Self::Text { running, path } => finish_text(*running, path, stale),
            Self::Images { running, folder } => finish_images(running, &folder, args, stale),
        }
    }
}

fn finish_text(
    running: RunningLlmTask,
    path: Option<PathBuf>,
    stale: &mut StaleOutputs,
) -> Result<FinishedTask> {
    let prompt = running.prepared().job().prompt.clone();
    let (result, completion) = running.finish().map_err(Failure::from)?;
    match &path {
        Some(path) => write_atomically(path, result.to_json().as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => print(&(result.to_json() + "\n"))?,
    }
    stale.remove(path.as_slice())?;
    let Usage { prompt_tokens, completion_tokens, .. } = result.usage;
    Ok(FinishedTask { prompt, prompt_tokens, completion_tokens, completion })
}

fn finish_images(
    running: RunningImageTask,
    folder: &Path,
    args: &Args,
    stale: &mut StaleOutputs,
) -> Result<FinishedTask> {
    let generated = progress::wait(running).map_err(task_failure)?;
    let paths = (generated.write(|index| image_path(folder, index)))
        .with_context(|| format!("cannot write the images in {}", folder.display()))?;
    stale.remove(&paths)?;
    warn_of_other_images(folder, paths.len());
    if args.output_dir.is_none() {
        paths.iter().try_for_each(|path| print(&format!("{}\n", path.display())))?;
    }
    Ok(FinishedTask {
        prompt: Vec::new(),
        prompt_tokens: 0,
        completion_tokens: 0,
        completion: generated.completion,
    })
}

/// Gives an engine's error the words that a node looks for.
fn task_failure(error: EngineError) -> Failure {
    RunError::from(error).into()
}
