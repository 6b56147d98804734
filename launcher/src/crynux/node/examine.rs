//! Prepares an inference task, and finds out whether our result would be the stock worker's. It
//! touches no device, so neither side's model is disturbed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crynux_protocol::job::Job;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::NodeOptions;
use super::open_models::OpenModels;
use super::route::Parity;
use crate::crynux::release::{self, Release};
use crate::crynux::task::image_task::ImageTask;
use crate::crynux::task::{LlmTask, ModelKey, PreparedLlmTask, StockLlm, TaskError};
use crate::crynux::verify::{
    Agreement, Conditions, Features, Records, RunContext, check_libraries,
};
use crate::crynux::wire::{Inference, ModelFile, Reply, TaskFrame, TaskKind};
use crate::devices::Machine;
use crate::imagegen::{ImageRequest, PreparedImageTask};
use crate::util::digests::UnreadableFile;
use crate::web::status::StatusTracker;

/// The delegate, as its greeting describes it.
#[derive(Clone)]
pub struct StockVersion {
    pub version: String,
    pub release: &'static Release,
}

/// A task that is ready for our engine.
pub struct Candidate {
    pub parity: Parity,
    pub work: Work,
    /// What the node is told if it succeeds.
    pub reply: Reply,
    /// Set if the records decide its parity: its conditions, and what it would count for.
    pub comparable: Option<(Conditions, Agreement)>,
    pub preparation: Duration,
}

pub enum Work {
    Text(Arc<(ModelKey, StockLlm)>, Box<PreparedLlmTask>),
    Images(Box<ImageRequest>, Box<PreparedImageTask>),
}

pub struct Examiner {
    pub options: NodeOptions,
    models: OpenModels,
    tracker: Option<StatusTracker>,
}

/// What is known of a task before the records are read.
enum Comparability {
    Decided(Parity),
    Comparable(Box<Conditions>, Agreement),
}

impl Examiner {
    pub fn new(options: NodeOptions, tracker: Option<StatusTracker>) -> Self {
        Self { options, models: OpenModels::default(), tracker }
    }

    /// Models are planned for `machine`.
    pub fn examine(
        &self,
        frame: &TaskFrame,
        machine: &Machine,
        stock: Option<&StockVersion>,
    ) -> Result<Candidate, TaskError> {
        let started = Instant::now();
        let (work, reply, comparability) = match &frame.kind {
            TaskKind::Llm(task) => self.text(frame, task, machine, stock)?,
            TaskKind::Images(task) => self.images(frame, task, machine, stock)?,
            _ => {
                return Err(TaskError::execution("only the stock worker takes tasks of this type"));
            }
        };
        let (parity, comparable) = match comparability {
            Comparability::Decided(parity) => (parity, None),
            Comparability::Comparable(conditions, task) => {
                // They are read for each task, so that a new or withdrawn pass needs no restart.
                let covered = Records::load(&self.options.records).covers_task(&conditions, &task);
                (Parity::from_records(covered), Some((*conditions, task)))
            }
        };
        Ok(Candidate { parity, work, reply, comparable, preparation: started.elapsed() })
    }

    fn text(
        &self,
        frame: &TaskFrame,
        Inference { args, files, .. }: &Inference,
        machine: &Machine,
        stock: Option<&StockVersion>,
    ) -> Result<(Work, Reply, Comparability), TaskError> {
        let mut unknown_keys = Vec::new();
        let mut task = match stock {
            Some(stock) => {
                LlmTask::parse_for(stock.release, args, &mut |it| unknown_keys.push(it))?
            }
            None => LlmTask::parse(args)?,
        };
        refuse_unknown_keys(&unknown_keys, stock)?;
        if task.release.loads_by_commit && (stock.is_some() || files.is_some()) {
            task.revision = Some(allocated_commit(&task, files.as_deref().unwrap_or_default())?);
        }
        check_libraries(&task.model_key(), machine, &self.options.engine)?;
        let opened = self.models.llm(&task.model_key(), machine, &self.options)?;
        let (key, llm) = &*opened;
        self.tracker.iter().for_each(|tracker| tracker.name_model(&llm.base.model, &task.model));
        let differs = llm.differs_from_stock(&task);
        // A task's own template is untrusted code, and the task goes to the delegate in any case.
        if let Some(why) = differs.filter(|_| task.has_custom_template() && stock.is_some()) {
            return Err(TaskError::execution(why));
        }
        let prepared = llm.prepare(&task)?;
        let comparability = match (llm.beyond_stock(&task), differs) {
            (Some(why), _) => Comparability::Decided(Parity::BeyondStock(why)),
            (None, Some(why)) => Comparability::Decided(Parity::Differs(why)),
            (None, None) => self.compare_with(stock, machine, |context| {
                let (job, conditions) =
                    (prepared.job(), Conditions::of_llm(key, &llm.base, context)?);
                Ok((conditions, text_identity(args, job), Features::of(&task, job)))
            }),
        };
        let reply = Reply::of_inference(frame, task.release, llm.base.model.plan().dtype);
        Ok((Work::Text(opened.clone(), prepared.into()), reply, comparability))
    }

    fn images(
        &self,
        frame: &TaskFrame,
        Inference { args, .. }: &Inference,
        machine: &Machine,
        stock: Option<&StockVersion>,
    ) -> Result<(Work, Reply, Comparability), TaskError> {
        let release = stock.map_or(&release::V3_5, |stock| stock.release);
        if !release.runs_unets {
            return Err(TaskError::execution(
                "only the stock worker runs this release's pipelines",
            ));
        }
        let ImageTask { request, unknown_keys, .. } = ImageTask::parse(args)?;
        refuse_unknown_keys(&unknown_keys, stock)?;
        let pipeline = self.models.pipeline(&request, machine, &self.options)?;
        self.tracker.iter().for_each(|it| it.name_model(&pipeline.model, &request.spec.base));
        let prepared = pipeline.prepare(&request)?;
        let comparability = self.compare_with(stock, machine, |context| {
            let conditions = Conditions::of_pipeline(&pipeline, context)?;
            Ok((
                conditions,
                Sha256::new_with_prefix(args),
                Features::of_images(&request, &prepared),
            ))
        });
        let reply = Reply::of_inference(frame, release, request.spec.dtype);
        Ok((Work::Images(request.into(), prepared.into()), reply, comparability))
    }

    fn compare_with(
        &self,
        stock: Option<&StockVersion>,
        machine: &Machine,
        describe: impl FnOnce(RunContext) -> Result<(Conditions, Sha256, Features), UnreadableFile>,
    ) -> Comparability {
        let Some(StockVersion { version, .. }) = stock else {
            return Comparability::Decided(Parity::Unverified("--unverified is given".into()));
        };
        let NodeOptions { plan, engine, .. } = &self.options;
        match describe(RunContext { machine, plan, engine, stock_version: version }) {
            Ok((conditions, identity, features)) => {
                let task = format!("{:x}", identity.finalize());
                Comparability::Comparable(conditions.into(), Agreement::new(task, features))
            }
            Err(unreadable) => Comparability::Decided(Parity::Unverified(unreadable.to_string())),
        }
    }
}

/// The described release drops such a key, but a patched worker may well obey it.
fn refuse_unknown_keys(keys: &[String], stock: Option<&StockVersion>) -> Result<(), TaskError> {
    match keys.first().filter(|_| stock.is_some()) {
        Some(key) => Err(TaskError::execution(format_args!("the key {key:.80} is not known"))),
        None => Ok(()),
    }
}

/// The commit that the relay has allocated outranks a branch or tag in the task.
fn allocated_commit(task: &LlmTask, files: &[ModelFile]) -> Result<String, TaskError> {
    let mut own = files.iter().filter(|file| file.repository == task.model);
    let commit = own.clone().next().map_or("", |file| &file.revision);
    if commit.is_empty() || !own.all(|file| file.is_llm() && file.revision == commit) {
        return Err(TaskError::execution("the node has not allocated one commit of the model"));
    }
    match &task.revision {
        Some(asked) if asked != commit && may_be_commit(asked) => {
            Err(TaskError::execution("the task names another commit than the allocated one"))
        }
        _ => Ok(commit.into()),
    }
}

/// Stock takes any 40 characters that Python reads as a hexadecimal number for a commit.
fn may_be_commit(revision: &str) -> bool {
    let fits = |it: char| it.is_ascii_hexdigit() || "xX_+-".contains(it) || !it.is_ascii_graphic();
    revision.chars().count() == 40 && revision.chars().all(fits)
}

/// Heartbeats repeat a few greedy prompts, each time with another seed that nothing reads. The
/// prompt's tokens are included because a template may write today's date.
fn text_identity(args: &str, job: &Job) -> Sha256 {
    let mut identity = match serde_json::from_str(args) {
        Ok(Value::Object(mut fields)) if job.sampling.draw.is_none() => {
            fields.remove("seed");
            Sha256::new_with_prefix(Value::Object(fields).to_string())
        }
        _ => Sha256::new_with_prefix(args),
    };
    job.prompt.iter().for_each(|token| identity.update(token.to_le_bytes()));
    identity
}
