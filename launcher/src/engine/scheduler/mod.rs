//! What the driver asks of a scheduler, whether of text or of images.

mod image;
mod text;

use crynux_protocol::diffusion::Image;
use crynux_protocol::job::Token;
use crynux_protocol::step::{Logprobs, TaskId, TaskOutput, Work};

use self::image::ImageScheduler;
pub use self::image::ImageTaskState;
use self::text::Scheduler;
pub use self::text::{MAX_RUNNING, SchedulerLimits, Task};
use super::image_decoding::{Decoded, PictureSource};
use super::{EngineError, Finish};
use crate::ranks::supervisor::{Blame, Deployment, ModelKind};

/// A task and how far it has come, which no group is running.
pub enum Order {
    Text(Box<Task>),
    Images(Box<ImageTaskState>),
}

impl Order {
    pub fn id(&self) -> TaskId {
        match self {
            Self::Text(task) => task.id,
            Self::Images(canvas) => canvas.id,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Update {
    Logprobs(Vec<Logprobs>),
    Tokens(Vec<Token>),
    /// A step of a beam search, whose tokens may belong to no answer.
    Searched,
    Done {
        rows: Vec<Vec<Token>>,
        finish: Finish,
        digest: Option<[u8; 32]>,
        logits: Vec<u8>,
    },
    /// How many strides all of a task's images have taken so far.
    Denoised(usize),
    ImageOutput(Vec<Image>),
    Failed(EngineError),
}

/// It is pure, and the one place where a task ends.
pub trait Schedule: Send {
    /// For another plan of the same model. No task may be running.
    fn replan(&mut self, deployment: &Deployment);
    fn take(&mut self, order: Order);
    fn tasks(&self) -> usize;
    /// Whether one more task could start beside those that it has.
    fn has_room(&self) -> bool;
    /// Forgets a task, and has the ranks release it if they hold it.
    fn cancel(&mut self, id: TaskId);
    /// Whether there is no task, and the ranks have nothing left to do.
    fn is_idle(&self) -> bool;
    /// What has happened to tasks since the last call.
    fn take_updates(&mut self) -> Vec<(TaskId, Update)>;
    /// The next step, if one can go out now. Each must be answered by [`Self::stepped`] in order,
    /// or all by [`Self::interrupted`].
    fn next_work(&mut self) -> Option<Work>;
    fn stepped(&mut self, sampled: Vec<TaskOutput>);
    /// The ranks have forgotten every task, so those that were running go first, and start over.
    fn interrupted(&mut self);
    /// Fails a task that is known to be at fault, and has the others of the step run alone.
    fn blame(&mut self, tasks: &[TaskId], blame: Blame, cause: &str);
    /// Puts a small job first, with the id [`crate::ranks::supervisor::SELF_TEST`]. It runs alone, and
    /// again after every crash.
    fn queue_self_test(&mut self);
    /// A waiting task whose images should be decoded now.
    fn next_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        None
    }
    /// Takes what came of that, if the task is still here and waits for it.
    fn supply_pictures(&mut self, _id: TaskId, _decoded: &mut Option<Decoded>) {}
    /// Gives up every task, oldest first. The ranks must have forgotten them.
    fn take_back(&mut self) -> Vec<Order>;
}

pub fn for_deployment(deployment: &Deployment) -> Box<dyn Schedule> {
    match &deployment.kind {
        ModelKind::Decoder(_) | ModelKind::Nothing => {
            Box::new(Scheduler::new((&deployment.plan).into()))
        }
        ModelKind::Pipeline(pipeline) => {
            Box::new(ImageScheduler::new(pipeline.unet_units(), &deployment.plan))
        }
    }
}
