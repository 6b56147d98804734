//! The one stream of numbered steps that every rank of a group executes in order.

use std::iter::repeat_n;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::diffusion::{ImageOutput, ImageWork};
use crate::draft::DraftRequest;
use crate::job::{Job, Token};
use crate::mask::TaskMasks;
use crate::span::{BlockCopy, Span, SpanKind};

pub type TaskId = u64;

/// Under `invariant` a row takes cache memory this many positions at a time.
pub const PAGE_TOKENS: usize = 64;
/// Under `invariant` this many rows share one pass over the weights. A step may hold more.
pub const BATCH_ROWS: usize = 64;
/// Under `invariant` a group runs up to this many tasks at once.
pub const MAX_RUNNING_TASKS: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Counts from 0 in each generation.
    pub number: u64,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Under `reference`, registers a task, runs its prefill and samples its first tokens.
    Prefill {
        task: TaskId,
        /// Shared by the copies for all ranks, since its pixels may take 200 MB.
        #[serde(serialize_with = "write_job", deserialize_with = "read_job")]
        job: Arc<Job>,
    },
    /// Under `reference`, advances every row of a task by one token.
    Decode(DecodeInput),
    /// Under `invariant`, only registers a task. A picture that the prefix cache covers has no
    /// pixels.
    Admit {
        task: TaskId,
        #[serde(serialize_with = "write_job", deserialize_with = "read_job")]
        job: Arc<Job>,
    },
    /// Under `invariant`, computes these in order. Neighbouring generated spans share their passes.
    Spans(Vec<Span>),
    /// Samples the logits that these tasks hold. Each needs this before its next pass.
    Sample(Vec<TaskMasks>),
    /// Under `invariant`, runs the drafter.
    Draft(Vec<DraftRequest>),
    /// Under `invariant`, copies blocks of the cache.
    Copy(Vec<BlockCopy>),
    /// Advances an image task.
    Image { task: TaskId, work: ImageWork },
    /// Frees a task's memory, whether it ended or was cancelled.
    Release(TaskId),
}

fn write_job<S: Serializer>(job: &Job, serializer: S) -> Result<S::Ok, S::Error> {
    job.serialize(serializer)
}

fn read_job<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Arc<Job>, D::Error> {
    Job::deserialize(deserializer).map(Arc::new)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecodeInput {
    pub task: TaskId,
    /// Each row's last token. `None` where every rank samples, and so has them on its device.
    pub tokens: Option<Vec<Token>>,
    /// With the tokens of a beam search, the row that each one continues.
    pub parents: Option<Vec<u32>>,
    /// See [`crate::job::Sampling::is_masked`].
    pub holds_logits: bool,
}

/// A sampling rank's output for one position of a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskOutput {
    pub task: TaskId,
    /// A token a row, or `None` if the probabilities were not finite. A [`Work::Draft`] gives the
    /// drafts instead.
    pub tokens: Option<Vec<Token>>,
    pub beams: Option<BeamStep>,
    /// The SHA-256 of the task's float32 logits up to this step, if the job asked for it.
    pub digest: Option<[u8; 32]>,
    /// This step's logits, `[rows, vocab]` in little-endian float32, if the job asked for them.
    #[serde(with = "serde_bytes")]
    pub logits: Vec<u8>,
    /// Each row's logprobs, if the job asked for them.
    pub logprobs: Vec<Logprobs>,
    /// The output of an image step, in place of all the above. A rank that has none sends no
    /// `TaskOutput`.
    pub image: Option<ImageOutput>,
}

/// Log-probabilities as the model gave them, before any penalty, temperature or filter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub chosen: f32,
    /// Most likely first.
    pub top: Vec<(Token, f32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BeamStep {
    /// For each token, the row of the step before that it continues.
    pub parents: Vec<u32>,
    /// The finished hypotheses, best first, once the search is over.
    pub answers: Option<Vec<BeamHypothesis>>,
}

/// The last step of a sequence, from which the rest can be traced back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BeamHypothesis {
    /// The length in new tokens. It is 0 where the search found too few hypotheses.
    pub length: u32,
    pub parent: u32,
    pub token: Token,
}

impl Work {
    /// The job of a step that brings a task to the ranks.
    pub fn job(&self) -> Option<&Arc<Job>> {
        match self {
            Self::Prefill { job, .. } | Self::Admit { job, .. } => Some(job),
            _ => None,
        }
    }

    pub fn job_mut(&mut self) -> Option<&mut Arc<Job>> {
        match self {
            Self::Prefill { job, .. } | Self::Admit { job, .. } => Some(job),
            _ => None,
        }
    }

    /// A copy for a rank that has no vision tower.
    pub fn without_pixels(&self) -> Self {
        let mut work = self.clone();
        if let Some(job) = work.job_mut().filter(|job| job.images.is_some()) {
            *job = job.without_pixels().into();
        }
        work
    }

    /// The step for a rank that does not sample.
    pub fn without_masks(mut self) -> Self {
        if let Self::Sample(tasks) = &mut self {
            tasks.iter_mut().for_each(|task| task.masks.clear());
        }
        self
    }

    pub fn tasks(&self) -> Vec<TaskId> {
        match self {
            Self::Prefill { task, .. }
            | Self::Decode(DecodeInput { task, .. })
            | Self::Admit { task, .. }
            | Self::Image { task, .. }
            | Self::Release(task) => vec![*task],
            Self::Spans(spans) => spans.iter().map(|span| span.task).collect(),
            Self::Sample(tasks) => tasks.iter().map(|masks| masks.task).collect(),
            Self::Draft(requests) => requests.iter().map(|request| request.task).collect(),
            Self::Copy(copies) => {
                copies.chunk_by(|one, next| one.task == next.task).map(|run| run[0].task).collect()
            }
        }
    }

    /// The task of each output that a rank reports, if it samples or has an image.
    pub fn output_tasks(&self) -> Vec<TaskId> {
        match self {
            Self::Prefill { job, .. } if job.sampling.is_masked => Vec::new(),
            Self::Decode(input) if input.holds_logits => Vec::new(),
            Self::Prefill { .. } | Self::Decode(_) | Self::Image { .. } => self.tasks(),
            Self::Spans(spans) => {
                let sampled = spans.iter().filter(|span| !span.holds_logits);
                sampled.flat_map(|span| repeat_n(span.task, span.outputs())).collect()
            }
            Self::Sample(tasks) => {
                tasks.iter().flat_map(|masks| repeat_n(masks.task, masks.positions)).collect()
            }
            Self::Draft(requests) => {
                requests.iter().filter(|it| it.count > 0).map(|request| request.task).collect()
            }
            Self::Admit { .. } | Self::Copy(_) | Self::Release(_) => Vec::new(),
        }
    }

    /// The size of the prefill that the step is, or is a part of. It is 0 for any other step.
    pub fn prompt_tokens(&self) -> usize {
        self.prefill_sizes().map(|[tokens, _]| tokens).sum()
    }

    /// About how many tokens at the start of a prompt would take as long as the step's prefill.
    pub fn prefill_cost(&self) -> usize {
        self.prefill_sizes().map(|[_, cost]| cost).sum()
    }

    fn prefill_sizes(&self) -> impl Iterator<Item = [usize; 2]> {
        let (whole, spans) = match self {
            Self::Prefill { job, .. } => (Some([job.rows * job.prompt.len(); 2]), &[][..]),
            Self::Spans(spans) => (None, &spans[..]),
            _ => (None, &[][..]),
        };
        whole.into_iter().chain(spans.iter().filter_map(|span| match span.kind {
            SpanKind::Prompt { length, cost } => Some([length, cost]),
            SpanKind::Decode | SpanKind::Replay | SpanKind::Verify => None,
        }))
    }
}
