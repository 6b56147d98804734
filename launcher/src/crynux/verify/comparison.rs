//! Runs the test cases natively and then on the stock worker, and records the outcome.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use crynux_protocol::description::DType;

use super::cases::{self, ParsedTask, TestCase, TestCases};
use super::images;
use super::native::{ModelUnderTest, run_natively};
use super::report::{CaseReport, GroupReport, Outcome, Output, Report, Verdict};
use super::{Conditions, Features, Records, RecordsError, RunContext};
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
    pub timeout: Duration,
    pub records: &'a Path,
}

/// Test cases that use the same weights in one dtype, and so share their conditions.
struct CaseGroup {
    model: ModelUnderTest,
    cases: Vec<TestCase>,
}

impl Comparison<'_> {
    pub fn run(&self, tasks: TestCases) -> Result<Report, VerifyError> {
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

    fn group(&self, tasks: TestCases) -> Result<Vec<CaseGroup>, VerifyError> {
        let given = match tasks {
            TestCases::BuiltIn { dtype, variant } => {
                return Ok(vec![self.built_in(dtype, variant)?]);
            }
            TestCases::Given(given) => given,
        };
        let mut groups: Vec<CaseGroup> = Vec::new();
        for case in given {
            let model = match &case.task {
                ParsedTask::Text(task) => ModelUnderTest::Llm(self.open(task.dtype)?.into()),
                ParsedTask::Images(task) => ModelUnderTest::ImageModel(
                    ImageModel::for_request(task, self.machine, self.plan, self.hub)
                        .map_err(TaskError::from)?
                        .into(),
                ),
            };
            match groups.iter_mut().find(|group| group.model.shares_conditions(&model)) {
                Some(group) => group.cases.push(case),
                None => groups.push(CaseGroup { model, cases: vec![case] }),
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
    ) -> Result<CaseGroup, VerifyError> {
        if hub::is_pipeline(self.model, self.hub).map_err(OpenError::from)? {
            let config =
                PipelineConfig::fetch(&stock_pipeline_spec(self.model, variant, dtype), self.hub)?;
            let defaults = config.defaults();
            let image_model =
                ImageModel::open(&config, defaults.size, self.machine, self.plan, self.hub)?;
            let cases = images::built_in(&config.spec, &defaults)?;
            return Ok(CaseGroup { model: ModelUnderTest::ImageModel(image_model.into()), cases });
        } else if variant.is_some() {
            return Err(VerifyError::Variant);
        }
        let llm = self.open(dtype)?;
        let cases = cases::built_in(self.model, dtype, &llm)?;
        Ok(CaseGroup { model: ModelUnderTest::Llm(llm.into()), cases })
    }

    fn compare(&self, group: &CaseGroup, stock: &mut Delegate) -> Result<GroupReport, VerifyError> {
        let (machine, plan, stock_version) = (self.machine, self.plan, stock.version());
        let context = RunContext { machine, plan, engine: self.engine, stock_version };
        let conditions = match &group.model {
            ModelUnderTest::Llm(llm) => Conditions::of_llm(self.model, &llm.base, context)?,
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
                    stock.release()?;
                }
                let folder = tempfile::tempdir().map_err(VerifyError::Scratch)?;
                set_verdict(row, self.run_on_stock(stock, case, folder.path()));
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
        } else if stock.version() != conditions.stock_version {
            return Err(VerifyError::Updated(conditions.stock_version, stock.version().into()));
        } else if features.is_empty() {
            Outcome::NothingCompared
        } else {
            Outcome::Passed { covered: Records::add(self.records, &conditions, &features)? }
        };
        Ok(GroupReport { conditions, tasks: rows, outcome })
    }

    fn run_on_stock(
        &self,
        stock: &mut Delegate,
        case: &TestCase,
        folder: &Path,
    ) -> Result<Output, String> {
        tracing::info!("stock: {}", case.name);
        let started = Instant::now();
        let (id, args) = (folder.to_string_lossy(), &case.args);
        let task = match case.task {
            ParsedTask::Text(_) => frames::TaskFrame::llm(&id, args, folder),
            ParsedTask::Images(_) => frames::TaskFrame::images(&id, args, folder),
        };
        match stock.run_unless(&task, &|| started.elapsed() > self.timeout) {
            Ok(frames::Outcome::Success) => read_output(case, folder, started.elapsed()),
            Ok(frames::Outcome::Error { traceback, .. }) => {
                tracing::warn!("the stock worker's error:\n{}", traceback.trim_end());
                let last_line = traceback.trim_end().lines().last().unwrap_or_default();
                Err(format!("the stock worker said {last_line:.200}"))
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

fn read_output(case: &TestCase, folder: &Path, time: Duration) -> Result<Output, String> {
    match &case.task {
        ParsedTask::Text(_) => match fs::read(folder.join("0.json")) {
            Ok(bytes) => Ok(Output::new(bytes, time)),
            Err(error) => Err(format!("the stock worker left no 0.json: {error}")),
        },
        ParsedTask::Images(task) => {
            Ok(Output::of_images(images::hashes_in(folder, task.images)?, time))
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
