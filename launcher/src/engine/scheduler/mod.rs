//! What the driver asks of a scheduler, whether of text or of images.

mod image;
mod text;

use crynux_protocol::diffusion::Image;
use crynux_protocol::job::Token;
use crynux_protocol::step::{Logprobs, TaskId, TaskOutput, Work};

use self::image::ImageScheduler;
pub use self::image::ImageTaskState;
use self::text::TextScheduler;
pub use self::text::{MAX_RUNNING, SchedulerLimits, TextTaskState};
use super::image_decoding::{DecodedPictures, PictureSource};
use super::{EngineError, Finish};
use crate::ranks::supervisor::{Deployment, ModelKind, TaskFault};

/// A task and how far it has come, which no group is running.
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
    Logprobs(Vec<Logprobs>),
    Tokens(Vec<Token>),
    /// A step of a beam search, whose tokens may belong to no answer.
    BeamStep,
    Done {
        rows: Vec<Vec<Token>>,
        finish: Finish,
        digest: Option<[u8; 32]>,
        logits: Vec<u8>,
    },
    /// How many strides all of a task's images have taken so far.
    Denoised(usize),
    Images(Vec<Image>),
    Failed(EngineError),
}

/// It is pure, and the one place where a task ends.
pub trait Scheduler: Send {
    /// For another plan of the same model. No task may be running.
    fn replan(&mut self, deployment: &Deployment);
    fn add_task(&mut self, task: TaskState);
    fn task_count(&self) -> usize;
    /// Whether one more task could start beside those that it has.
    fn has_capacity(&self) -> bool;
    /// Forgets a task, and has the ranks release it if they hold it.
    fn cancel(&mut self, id: TaskId);
    /// Whether there is no task, and the ranks have nothing left to do.
    fn is_idle(&self) -> bool;
    /// What has happened to tasks since the last call.
    fn take_updates(&mut self) -> Vec<(TaskId, TaskUpdate)>;
    /// The next step, if one can go out now. Each must be answered by [`Self::on_step_finished`] in order,
    /// or all by [`Self::on_interrupted`].
    fn schedule(&mut self) -> Option<Work>;
    fn on_step_finished(&mut self, outputs: Vec<TaskOutput>);
    /// The ranks have forgotten every task, so those that were running go first, and start over.
    fn on_interrupted(&mut self);
    /// Fails a task that is known to be at fault, and has the others of the step run alone.
    fn on_task_fault(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str);
    /// Puts a small job first, with the id [`crate::ranks::supervisor::SELF_TEST`]. It runs alone, and
    /// again after every crash.
    fn queue_self_test(&mut self);
    /// A waiting task whose images should be decoded now.
    fn next_pictures_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        None
    }
    /// Takes what came of that, if the task is still here and waits for it.
    fn on_pictures_decoded(&mut self, _id: TaskId, _decoded: &mut Option<DecodedPictures>) {}
    /// Gives up every task, oldest first. The ranks must have forgotten them.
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
