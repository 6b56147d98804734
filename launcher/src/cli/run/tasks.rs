use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use crynux_protocol::description::DType;
use crynux_protocol::plan::Numerics;

use super::args::{Args, announce};
use super::destinations::result_path;
use super::logits::watched;
use super::report::Finished;
use crate::cli::exit::Failure;
use crate::cli::options::print;
use crate::crynux::{LlmTask, MAX_TASK_BYTES, TaskError};
use crate::devices::{DeviceKind, Machine};
use crate::engine::Engine;
use crate::llm::{Llm, Running};
use crate::output::write_atomically;
use crate::text_file;

/// Runs every task, even if some fail.
pub fn run(args: &Args) -> Result<Vec<Finished>> {
    let machine = Machine::discover(&args.shared.devices).map_err(TaskError::execution)?;
    if !machine.is_cuda() && args.shared.devices.device == DeviceKind::Auto {
        tracing::warn!(
            "no GPU is available, and the CPU gives other bytes than a Crynux node's cards; \
             --device cuda makes this an error"
        );
    }
    let engine = args.shared.start_engine(&machine);
    let mut batch = Batch { args, machine, engine, models: HashMap::new() };
    let started: Vec<_> = args
        .task
        .iter()
        .enumerate()
        .map(|(index, path)| batch.start(index, &read(path)?))
        .collect();

    let (mut finished, mut failures) = (Vec::new(), Vec::new());
    for (started, path) in started.into_iter().zip(&args.task) {
        match started.and_then(Started::finish) {
            Ok(task) => finished.push(task),
            Err(error) if args.task.len() == 1 => return Err(error),
            Err(error) => failures.push(error.context(path.display().to_string())),
        }
    }
    // The last one sets the exit code, and a fault of the machine outranks a bad task.
    failures.sort_by_key(|error| error.downcast_ref::<Failure>().map(|failure| failure.code));
    let Some(last) = failures.pop() else { return Ok(finished) };
    failures.iter().for_each(|error| tracing::error!("{error:#}"));
    Err(last.context(format!("{} of {} tasks failed", failures.len() + 1, args.task.len())))
}

fn read(path: &Path) -> Result<LlmTask> {
    let json = text_file::read_argument(path, MAX_TASK_BYTES).map_err(|error| {
        TaskError::execution(format_args!("cannot read the task {}: {error}", path.display()))
    })?;
    Ok(LlmTask::parse(&json)?)
}

struct Batch<'a> {
    args: &'a Args,
    machine: Machine,
    engine: Engine,
    models: HashMap<(String, Option<DType>), Rc<Llm>>,
}

struct Started {
    running: Running,
    /// `None` is stdout.
    path: Option<PathBuf>,
}

impl Batch<'_> {
    fn start(&mut self, index: usize, task: &LlmTask) -> Result<Started> {
        let shared = &self.args.shared;
        let (llm, is_new) = match self.models.entry((task.model.clone(), task.dtype)) {
            Entry::Occupied(known) => (known.get().clone(), false),
            Entry::Vacant(new) => {
                let llm =
                    Llm::open(&task.model, task.dtype, &self.machine, &shared.plan, &shared.hub);
                (new.insert(Rc::new(llm.map_err(TaskError::from)?)).clone(), true)
            }
        };
        self.engine.preload(&llm.model);
        let mut prepared = llm.prepare(task)?;
        prepared.job = watched(self.args, &prepared.job, &llm.model)?;
        let running = llm.submit(&self.engine, prepared).map_err(Failure::from)?;
        // Whoever chooses other numerics is not after the stock worker's bytes.
        if llm.model.plan().numerics == Numerics::Reference
            && let Some(reason) = llm.differs_from_stock(task)
        {
            tracing::warn!("{reason}");
        }
        if is_new {
            announce(&llm.model, &self.machine);
        }
        Ok(Started { running, path: result_path(self.args, index) })
    }
}

impl Started {
    fn finish(self) -> Result<Finished> {
        let prompt = self.running.prepared().job.prompt.clone();
        let (result, completion) = self.running.finish().map_err(Failure::from)?;
        match self.path {
            Some(path) => write_atomically(&path, result.to_json().as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?,
            None => print(&(result.to_json() + "\n"))?,
        }
        Ok(Finished { prompt, usage: result.usage, completion })
    }
}
