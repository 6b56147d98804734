//! Runs the trials here and then on the stock worker, and records the outcome.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use crynux_protocol::description::DType;

use super::cases::{self, Parsed, Tasks, Trial};
use super::images;
use super::native::{Subject, run_here};
use super::report::{Answer, Outcome, Report, Row, Section, Verdict};
use super::{Conditions, Features, Records, RecordsError, Setting};
use crate::crynux::delegate::{Delegate, DelegateError, DelegateSettings};
use crate::crynux::task::image_task::stock_pipeline_spec;
use crate::crynux::task::{StockLlm, TaskError};
use crate::crynux::wire::frames::{self, Role};
use crate::devices::Machine;
use crate::engine::{Engine, EngineOptions, OpenError};
use crate::imagegen::{ImageModel, PipelineConfig};
use crate::models::hub::{self, HubOptions};
use crate::planner::PlanOptions;
use crate::text::llm::Llm;
use crate::util::digests::UnreadableFile;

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
    #[error("--variant is only for image pipelines")]
    Variant,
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

/// Trials that come to the same weights in one dtype, and so share their conditions.
struct Group {
    subject: Subject,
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
        let given = match tasks {
            Tasks::BuiltIn { dtype, variant } => return Ok(vec![self.built_in(dtype, variant)?]),
            Tasks::Given(given) => given,
        };
        let mut groups: Vec<Group> = Vec::new();
        for trial in given {
            let subject = match &trial.task {
                Parsed::Text(task) => Subject::Llm(self.open(task.dtype)?.into()),
                Parsed::Images(task) => Subject::ImageModel(
                    ImageModel::for_request(task, self.machine, self.plan, self.hub)
                        .map_err(TaskError::from)?
                        .into(),
                ),
            };
            match groups.iter_mut().find(|group| group.subject.is_like(&subject)) {
                Some(group) => group.trials.push(trial),
                None => groups.push(Group { subject, trials: vec![trial] }),
            }
        }
        Ok(groups)
    }

    fn open(&self, dtype: Option<DType>) -> Result<StockLlm, OpenError> {
        Llm::open(self.model, dtype, self.machine, self.plan, self.hub).map(StockLlm::new)
    }

    fn built_in(
        &self,
        dtype: Option<DType>,
        variant: Option<String>,
    ) -> Result<Group, VerifyError> {
        if hub::is_pipeline(self.model, self.hub).map_err(OpenError::from)? {
            let outline =
                PipelineConfig::fetch(&stock_pipeline_spec(self.model, variant, dtype), self.hub)?;
            let habits = outline.habits();
            let painter =
                ImageModel::open(&outline, habits.size, self.machine, self.plan, self.hub)?;
            let trials = images::built_in(&outline.spec, &habits)?;
            return Ok(Group { subject: Subject::ImageModel(painter.into()), trials });
        } else if variant.is_some() {
            return Err(VerifyError::Variant);
        }
        let llm = self.open(dtype)?;
        let trials = cases::built_in(self.model, dtype, &llm)?;
        Ok(Group { subject: Subject::Llm(llm.into()), trials })
    }

    fn compare(&self, group: &Group, stock: &mut Delegate) -> Result<Section, VerifyError> {
        let (machine, plan, stock_version) = (self.machine, self.plan, stock.version());
        let setting = Setting { machine, plan, engine: self.engine, stock_version };
        let conditions = match &group.subject {
            Subject::Llm(llm) => Conditions::observe(self.model, &llm.base, setting)?,
            Subject::ImageModel(painter) => Conditions::of_pipeline(painter, setting)?,
        };

        let engine = Engine::start(machine.clone(), self.engine);
        let mut rows: Vec<_> =
            group.trials.iter().map(|trial| run_here(&group.subject, &engine, trial)).collect();
        // This waits until the ranks have let go of the cards.
        drop(engine);

        let (mut withdrawn, mut loaded_with) = (false, None);
        for (row, trial) in rows.iter_mut().zip(&group.trials) {
            if row.ours.is_some() {
                // A warm stock worker would keep the scheduler that it was loaded with.
                if let Parsed::Images(task) = &trial.task
                    && loaded_with.replace(&task.scheduler) != Some(&task.scheduler)
                {
                    stock.release()?;
                }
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

        // The stock worker has read the files later than we did.
        group.subject.files().check()?;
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
        let (id, args) = (folder.to_string_lossy(), &trial.args);
        let task = match trial.task {
            Parsed::Text(_) => frames::Task::llm(&id, args, folder),
            Parsed::Images(_) => frames::Task::images(&id, args, folder),
        };
        match stock.run_unless(&task, &|| started.elapsed() > self.patience) {
            Ok(frames::Outcome::Success) => read_answer(trial, folder, started.elapsed()),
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

fn read_answer(trial: &Trial, folder: &Path, time: Duration) -> Result<Answer, String> {
    match &trial.task {
        Parsed::Text(_) => match fs::read(folder.join("0.json")) {
            Ok(bytes) => Ok(Answer::new(bytes, time)),
            Err(error) => Err(format!("the stock worker left no 0.json: {error}")),
        },
        Parsed::Images(task) => {
            Ok(Answer::of_images(images::hashes_in(folder, task.images)?, time))
        }
    }
}

fn judge(row: &mut Row, stock: Result<Answer, String>) {
    match (stock, &row.ours) {
        (Ok(stock), Some(ours)) => {
            row.detail = ours.difference(&stock);
            row.verdict = if row.detail.is_none() { Verdict::Same } else { Verdict::Different };
            if ours.is_blank() && stock.is_blank() {
                row.verdict = Verdict::Skipped;
                row.detail =
                    Some("every image is black on both sides, which proves nothing".into());
            }
            row.stock = Some(stock);
        }
        (stock, _) => row.detail = stock.err(),
    }
}

fn is_bad(row: &Row) -> bool {
    matches!(row.verdict, Verdict::Different | Verdict::Failed)
}
