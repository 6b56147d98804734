//! Runs the test cases natively and then on the stock worker, and records the outcome.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::cases::{ParsedTask, TestCase, TestCases};
use super::groups::CaseGroup;
use super::native::{ModelUnderTest, run_natively};
use super::report::{CaseReport, GroupReport, Outcome, Output, Report, Verdict};
use super::{Conditions, Features, Records, RecordsError, RunContext, Score, Timing};
use crate::crynux::delegate::{Delegate, DelegateError, DelegateSettings, Upstream};
use crate::crynux::release::Release;
use crate::crynux::task::{ModelKey, TaskError};
use crate::crynux::wire::{self, ModelFile, Reply, Role, TaskFrame, final_exception};
use crate::devices::Machine;
use crate::engine::{Engine, EngineOptions, OpenError};
use crate::models::hub::HubOptions;
use crate::planner::PlanOptions;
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
    #[error("--bitsandbytes is only for language models, beside stock release 3.8")]
    Bitsandbytes,
    #[error("this build does not know the stock worker's release {0}, so node gives it every task")]
    UnknownRelease(String),
    #[error("this release of the stock worker runs only image pipelines that we do not have")]
    OtherPipelines,
    #[error("this release of the stock worker loads only the branch main; drop --revision")]
    Revision,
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
    pub timeout: Duration,
    pub records: &'a Path,
}

impl Comparison<'_> {
    pub fn run(&self, tasks: TestCases) -> Result<Report, VerifyError> {
        Records::check_writable(self.records)?;
        tracing::info!("starting the stock worker");
        let mut stock = Delegate::start(self.command, Role::Inference, self.delegate)?;
        let unknown = || VerifyError::UnknownRelease(stock.hello().version.clone());
        let release = stock.release().ok_or_else(unknown)?;
        let groups = self.group(tasks, release)?;
        let mut comparisons = Vec::new();
        for group in &groups {
            stock.unload()?;
            comparisons.push(self.compare(group, &mut stock, release)?);
        }
        let any = |is: fn(&Outcome) -> bool| comparisons.iter().any(|it| is(&it.outcome));
        let passed = any(|it| matches!(it, Outcome::Passed { .. }))
            && !any(|it| matches!(it, Outcome::Failed { .. }));
        Ok(Report { passed, records: self.records.into(), comparisons })
    }

    fn compare(
        &self,
        group: &CaseGroup,
        stock: &mut Delegate,
        release: &Release,
    ) -> Result<GroupReport, VerifyError> {
        let (machine, plan, stock_version) = (self.machine, self.plan, &stock.hello().version);
        let context = RunContext { machine, plan, engine: self.engine, stock_version };
        let conditions = match &group.model {
            ModelUnderTest::Llm(key, llm) => Conditions::of_llm(key, &llm.base, context)?,
            ModelUnderTest::ImageModel(image_model) => {
                Conditions::of_pipeline(image_model, context)?
            }
        };

        let engine = Engine::start(machine.clone(), self.engine);
        let mut rows: Vec<_> =
            group.cases.iter().map(|case| run_natively(&group.model, &engine, case)).collect();
        // This waits until the ranks have released the GPUs.
        drop(engine);

        let (mut withdrawn, mut loaded_with) = (false, None);
        for (row, case) in rows.iter_mut().zip(&group.cases) {
            if row.ours.is_some() {
                // A warm stock worker would keep the scheduler that it was loaded with.
                if let ParsedTask::Images(task) = &case.task
                    && loaded_with.replace(&task.scheduler) != Some(&task.scheduler)
                {
                    stock.unload()?;
                }
                let folder = tempfile::tempdir().map_err(VerifyError::Scratch)?;
                set_verdict(
                    row,
                    self.run_on_stock(stock, release, &group.model, case, folder.path()),
                );
            }
            // Record it at once, since whoever sees a difference may well interrupt the rest.
            if is_failure(row) {
                tracing::warn!("{}: {}", row.name, row.detail.as_deref().unwrap_or_default());
                withdrawn |= match row.verdict {
                    Verdict::Different => Records::add_difference(self.records, &conditions)?,
                    _ => Records::withdraw(self.records, &conditions)?,
                };
            }
        }

        // The stock worker has read the files later than we did.
        group.model.files().check()?;
        let mut features = Features::default();
        let same = rows.iter().filter(|row| row.verdict == Verdict::Same);
        same.for_each(|row| features.add(&row.features));
        let outcome = if rows.iter().any(is_failure) {
            Outcome::Failed { withdrawn }
        } else if stock.hello().version != conditions.stock_version {
            return Err(VerifyError::Updated(
                conditions.stock_version,
                stock.hello().version.clone(),
            ));
        } else if features.is_empty() {
            Outcome::NothingCompared
        } else {
            let covered = Records::add(self.records, &conditions, &features)?;
            if matches!(group.model, ModelUnderTest::Llm(..)) {
                Records::add_timing(self.records, &conditions, warm_timing(&rows))?;
            }
            Outcome::Passed { covered }
        };
        Ok(GroupReport { conditions, tasks: rows, outcome })
    }

    fn run_on_stock(
        &self,
        stock: &mut Delegate,
        release: &Release,
        model: &ModelUnderTest,
        case: &TestCase,
        folder: &Path,
    ) -> Result<Output, String> {
        tracing::info!("stock: {}", case.name);
        let started = Instant::now();
        let (id, args) = (folder.to_string_lossy(), &case.args);
        let task = match model {
            ModelUnderTest::Llm(ModelKey { name, revision, .. }, _) => TaskFrame::llm(
                &id,
                args,
                folder,
                revision.as_ref().map(|it| ModelFile::llm(name, it)),
            ),
            ModelUnderTest::ImageModel(_) => TaskFrame::images(&id, args, folder),
        };
        match stock.run(&task, &Deadline { started, timeout: self.timeout }) {
            Ok(Reply { outcome: wire::Outcome::Error(traceback), .. }) => {
                tracing::warn!("the stock worker's error:\n{}", traceback.trim_end());
                Err(format!("the stock worker said {:.200}", final_exception(&traceback)))
            }
            Ok(reply) => {
                match Reply::of_inference(&task, release, model.dtype()).differing_field(&reply) {
                    Some(field) => {
                        Err(format!("the stock worker's reply differs from ours in {field}"))
                    }
                    None => read_output(case, folder, started.elapsed()),
                }
            }
            Err(DelegateError::Cancelled) => Err(format!(
                "the stock worker had no answer after {} s; --timeout allows more",
                self.timeout.as_secs()
            )),
            Err(error) => {
                tracing::warn!("{error}");
                Err(error.without_output())
            }
        }
    }
}

struct Deadline {
    started: Instant,
    timeout: Duration,
}

impl Upstream for Deadline {
    fn is_cancelled(&self) -> bool {
        self.started.elapsed() > self.timeout
    }
}

/// Leaves out the first task, in which each side loads the model.
fn warm_timing(rows: &[CaseReport]) -> Timing {
    let pairs = rows.iter().filter_map(|row| row.ours.as_ref().zip(row.stock.as_ref())).skip(1);
    pairs.fold(Timing::default(), |sum, (ours, stock)| Timing {
        stock_seconds: sum.stock_seconds + stock.seconds,
        native_seconds: sum.native_seconds + ours.seconds,
    })
}

fn read_output(case: &TestCase, folder: &Path, time: Duration) -> Result<Output, String> {
    match &case.task {
        ParsedTask::Text(_) => match fs::read(folder.join("0.json")) {
            Ok(bytes) => Ok(Output::new(bytes, time)),
            Err(error) => Err(format!("the stock worker left no 0.json: {error}")),
        },
        ParsedTask::Images(task) => {
            Ok(Output::of_images(Score::of_images_in(folder, task.images)?, time))
        }
    }
}

fn set_verdict(row: &mut CaseReport, stock: Result<Output, String>) {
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

fn is_failure(row: &CaseReport) -> bool {
    matches!(row.verdict, Verdict::Different | Verdict::Failed)
}
