//! The schedulers, which decide each group's next step: `text` for decoders, `image` for diffusion
//! pipelines, and the trait through which the driver uses either.

mod image;
mod text;

use std::time::Instant;

use crynux_protocol::diffusion::Image;
use crynux_protocol::job::Token;
use crynux_protocol::step::{Logprobs, TaskId, TaskOutput, Work};

use self::image::ImageScheduler;
pub use self::image::ImageTaskState;
use self::text::TextScheduler;
pub use self::text::{SchedulerLimits, TextTaskState};
use super::image_decoding::{DecodedPictures, PictureSource};
use super::kv_cache::CacheUsage;
use super::masks::MaskJob;
use super::{DraftCounts, DraftLogits, EngineError, Finish, ReplayProgress};
use crate::ranks::supervisor::{Deployment, ModelKind, TaskFault};

/// A task and its progress, while no scheduler holds it.
pub enum TaskState {
    Text(Box<TextTaskState>),
    Image(Box<ImageTaskState>),
}

impl TaskState {
    pub fn id(&self) -> TaskId {
        match self {
            Self::Text(task) => task.id,
            Self::Image(task) => task.id,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum TaskUpdate {
    /// The task is admitted, with this many of its prompt's tokens from the prefix cache.
    CachedTokens(usize),
    Preempted,
    /// The outcome of one span's drafts.
    Drafts(DraftCounts),
    DraftLogits(DraftLogits),
    Logprobs(Vec<Logprobs>),
    Tokens(Vec<Token>),
    /// A step of a beam search. Its tokens are not streamed, since their beams may yet be dropped.
    BeamStep,
    Done {
        rows: Vec<Vec<Token>>,
        finish: Finish,
        digest: Option<[u8; 32]>,
        logits: Vec<u8>,
    },
    /// How many denoising steps the task has run so far, over all its images.
    Denoised(usize),
    Images(Vec<Image>),
    Failed(EngineError),
}

/// A scheduler does no I/O, and is told the time. It alone decides when a task ends.
pub trait Scheduler: Send {
    /// Switches to another plan of the same model. No task may be running.
    fn replan(&mut self, deployment: &Deployment);
    fn add_task(&mut self, task: TaskState);
    fn task_count(&self) -> usize;
    /// Whether the scheduler accepts one more task.
    fn has_capacity(&self) -> bool;
    /// `None` unless the cache is paged.
    fn cache_usage(&self) -> Option<CacheUsage> {
        None
    }
    /// `None` unless running tasks are computing tokens that they have already given.
    fn replay(&self) -> Option<ReplayProgress> {
        None
    }
    /// How many of a task's prompt tokens the prefix cache has now.
    fn cached_tokens(&self, _task: &TaskState) -> usize {
        0
    }
    /// Forgets a task, and has the ranks release it if they hold it.
    fn cancel(&mut self, id: TaskId);
    /// Whether there is no task, and the ranks have nothing left to do.
    fn is_idle(&self) -> bool;
    /// Whether there are updates, and none that could change what runs next.
    fn has_only_new_tokens(&self) -> bool {
        false
    }
    /// What has happened to tasks since the last call.
    fn take_updates(&mut self) -> Vec<(TaskId, TaskUpdate)>;
    /// The next step, if one can be sent now. Each must be followed by [`Self::on_step_finished`]
    /// in order, or all by one [`Self::on_interrupted`].
    fn schedule(&mut self, now: Instant) -> Option<Work>;
    fn on_step_finished(&mut self, outputs: Vec<TaskOutput>, now: Instant);
    /// The ranks have dropped every task. The running ones go to the front of the queue for replay.
    fn on_interrupted(&mut self);
    /// Fails a task that is known to have caused the fault. The step's other tasks then run alone.
    fn on_task_fault(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str);
    /// Queues a small job first, with the id [`SELF_TEST`](crate::ranks::supervisor::SELF_TEST). It
    /// runs alone, and again after every crash.
    fn queue_self_test(&mut self);
    /// The masks that should be computed now. [`Self::schedule`] finds their results.
    fn take_mask_jobs(&mut self) -> Vec<MaskJob> {
        Vec::new()
    }
    /// A waiting task whose images should be decoded now.
    fn next_pictures_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        None
    }
    /// Takes the decoded pictures out of `decoded`, if this scheduler still waits for them.
    fn on_pictures_decoded(&mut self, _id: TaskId, _decoded: &mut Option<DecodedPictures>) {}
    /// Removes and returns every task, oldest first. The ranks must have dropped them.
    fn drain_tasks(&mut self) -> Vec<TaskState>;
}

pub fn for_deployment(deployment: &Deployment) -> Box<dyn Scheduler> {
    match &deployment.kind {
        ModelKind::Decoder(_) | ModelKind::Nothing => {
            Box::new(TextScheduler::new((&deployment.plan).into()))
        }
        ModelKind::Pipeline(pipeline) => {
            Box::new(ImageScheduler::new(pipeline.unet_units(), &deployment.plan))
        }
    }
}
