//! Runs the trials here and then on the stock worker, and records the outcome.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use crynux_protocol::description::DType;

use super::report::{Answer, Outcome, Report, Row, Section, Verdict};
use super::trials::{self, Tasks, Trial};
use super::{Conditions, Features, Records, RecordsError, Setting, UnreadableFile, as_verified};
use crate::crynux::TaskError;
use crate::delegate::{Delegate, DelegateError, DelegateSettings};
use crate::devices::Machine;
use crate::engine::{Engine, EngineOptions};
use crate::hub::HubOptions;
use crate::llm::{Llm, OpenError, RunError};
use crate::node::frames::{self, Role};
use crate::planner::PlanOptions;

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Task(#[from] TaskError),
    #[error(transparent)]
    Delegate(#[from] DelegateError),
    #[error(transparent)]
    Records(#[from] RecordsError),
    #[error(transparent)]
    Unreadable(#[from] UnreadableFile),
    #[error("cannot make a folder for the stock worker's results: {0}")]
    Scratch(io::Error),
    #[error("the stock worker went from version {0} to {1} during the run; verify again")]
    Updated(String, String),
}

pub struct Comparison<'a> {
    pub model: &'a str,
    pub machine: &'a Machine,
    pub plan: &'a PlanOptions,
    pub engine: &'a EngineOptions,
    pub hub: &'a HubOptions,
    /// The shell command line that starts the stock worker.
    pub command: &'a str,
    pub delegate: &'a DelegateSettings,
    /// How long the stock worker may take over one task.
    pub patience: Duration,
    pub records: &'a Path,
}

/// Trials that come to one dtype, and so share their conditions.
struct Group {
    llm: Llm,
    trials: Vec<Trial>,
}

impl Comparison<'_> {
    pub fn run(&self, tasks: Tasks) -> Result<Report, VerifyError> {
        Records::check_writable(self.records)?;
        let groups = self.group(tasks)?;
        tracing::info!("starting the stock worker");
        let mut stock = Delegate::start(self.command, Role::Inference, self.delegate)?;
        let mut comparisons = Vec::new();
        for group in &groups {
            stock.release()?;
            comparisons.push(self.compare(group, &mut stock)?);
        }
        let any = |is: fn(&Outcome) -> bool| comparisons.iter().any(|it| is(&it.outcome));
        let passed = any(|it| matches!(it, Outcome::Passed { .. }))
            && !any(|it| matches!(it, Outcome::Failed { .. }));
        Ok(Report { passed, records: self.records.into(), comparisons })
    }

    fn group(&self, tasks: Tasks) -> Result<Vec<Group>, VerifyError> {
        let open =
            |dtype: Option<DType>| Llm::open(self.model, dtype, self.machine, self.plan, self.hub);
        let given = match tasks {
            Tasks::BuiltIn(dtype) => {
                let llm = open(dtype)?;
                return Ok(vec![Group { trials: trials::built_in(self.model, dtype, &llm)?, llm }]);
            }
            Tasks::Given(given) => given,
        };
        let mut groups: Vec<Group> = Vec::new();
        for trial in given {
            let llm = open(trial.task.dtype)?;
            let dtype = llm.model.plan().dtype;
            match groups.iter_mut().find(|group| group.llm.model.plan().dtype == dtype) {
                Some(group) => group.trials.push(trial),
                None => groups.push(Group { llm, trials: vec![trial] }),
            }
        }
        Ok(groups)
    }

    fn compare(&self, group: &Group, stock: &mut Delegate) -> Result<Section, VerifyError> {
        let (machine, plan, stock_version) = (self.machine, self.plan, stock.version());
        let setting = Setting { machine, plan, engine: self.engine, stock_version };
        let conditions = Conditions::observe(self.model, &group.llm, setting)?;

        let engine = Engine::start(machine.clone(), plan.numerics(), self.engine);
        let mut rows: Vec<_> =
            group.trials.iter().map(|trial| run_here(&group.llm, &engine, trial)).collect();
        // This waits until the ranks have let go of the cards.
        drop(engine);

        let mut withdrawn = false;
        for (row, trial) in rows.iter_mut().zip(&group.trials) {
            if row.ours.is_some() {
                let folder = tempfile::tempdir().map_err(VerifyError::Scratch)?;
                judge(row, self.run_on_stock(stock, trial, folder.path()));
            }
            // At once, since whoever sees a difference may well interrupt the rest.
            if is_bad(row) {
                tracing::warn!("{}: {}", row.name, row.detail.as_deref().unwrap_or_default());
                withdrawn |= match row.verdict {
                    Verdict::Different => Records::add_difference(self.records, &conditions)?,
                    _ => Records::withdraw(self.records, &conditions)?,
                };
            }
        }

        let mut features = Features::default();
        let same = rows.iter().filter(|row| row.verdict == Verdict::Same);
        same.for_each(|row| features.add(&row.features));
        let outcome = if rows.iter().any(is_bad) {
            Outcome::Failed { withdrawn }
        } else if stock.version() != conditions.stock_version {
            return Err(VerifyError::Updated(conditions.stock_version, stock.version().into()));
        } else if features.is_empty() {
            Outcome::NothingCompared
        } else {
            Outcome::Passed { covered: Records::add(self.records, &conditions, &features)? }
        };
        Ok(Section { conditions, tasks: rows, outcome })
    }

    fn run_on_stock(
        &self,
        stock: &mut Delegate,
        trial: &Trial,
        folder: &Path,
    ) -> Result<Answer, String> {
        tracing::info!("stock: {}", trial.name);
        let started = Instant::now();
        let task = frames::Task::llm(&folder.to_string_lossy(), &trial.args, folder);
        match stock.run_unless(&task, &|| started.elapsed() > self.patience) {
            Ok(frames::Outcome::Success) => match fs::read(folder.join("0.json")) {
                Ok(bytes) => Ok(Answer::new(bytes, started.elapsed())),
                Err(error) => Err(format!("the stock worker left no 0.json: {error}")),
            },
            Ok(frames::Outcome::Error { traceback, .. }) => {
                tracing::warn!("the stock worker's error:\n{}", traceback.trim_end());
                let last_line = traceback.trim_end().lines().last().unwrap_or_default();
                Err(format!("the stock worker said {last_line:.200}"))
            }
            Err(DelegateError::Cancelled) => Err(format!(
                "the stock worker had no answer after {} s; --timeout allows more",
                self.patience.as_secs()
            )),
            Err(error) => {
                tracing::warn!("{error}");
                Err(error.without_output())
            }
        }
    }
}

/// The verdict is final only if there is no answer of ours.
fn run_here(llm: &Llm, engine: &Engine, trial: &Trial) -> Row {
    let row = |verdict, features, ours, detail| Row {
        name: trial.name.clone(),
        verdict,
        features,
        ours,
        stock: None,
        detail,
    };
    let skipped = |why: String| row(Verdict::Skipped, Features::default(), None, Some(why));
    if let Some(why) = llm.differs_from_stock(&trial.task) {
        return skipped(why.into());
    }
    tracing::info!("ours: {}", trial.name);
    let started = Instant::now();
    let (features, result) = match llm.start(engine, &trial.task) {
        Ok(running) => (Features::of(&trial.task, &running.prepared().job), running.finish()),
        Err(RunError::Task(refusal)) => return skipped(refusal.detail),
        Err(error) => (Features::default(), Err(error)),
    };
    let mode = llm.model.plan().mode;
    match result.and_then(|done| as_verified(mode, done.1.status.transport).map(|()| done)) {
        Ok((result, completion)) => {
            let features = features.after(completion.rows.first().map_or(0, Vec::len));
            let answer = Answer::new(result.to_json().into(), started.elapsed());
            row(Verdict::Failed, features, Some(answer), None)
        }
        Err(error) => row(Verdict::Failed, features, None, Some(error.to_string())),
    }
}

fn judge(row: &mut Row, stock: Result<Answer, String>) {
    match (stock, &row.ours) {
        (Ok(stock), Some(ours)) => {
            row.detail = ours.difference(&stock);
            row.verdict = if row.detail.is_none() { Verdict::Same } else { Verdict::Different };
            row.stock = Some(stock);
        }
        (stock, _) => row.detail = stock.err(),
    }
}

fn is_bad(row: &Row) -> bool {
    matches!(row.verdict, Verdict::Different | Verdict::Failed)
}
