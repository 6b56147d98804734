//! What the driver asks of a scheduler, whether of text or of images.

use crynux_protocol::diffusion::{Image, ImageJob};
use crynux_protocol::job::{Job, Token};
use crynux_protocol::step::{Odds, Sampled, TaskId, Work};

use super::easel::Easel;
use super::scheduler::Scheduler;
use super::{EngineError, Enough, Finish};
use crate::supervisor::{Blame, Blueprint, Deployment};

pub enum Order {
    Text(Box<Job>, Option<Enough>),
    Images(ImageJob),
}

#[derive(Debug, PartialEq)]
pub enum Update {
    Odds(Vec<Odds>),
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
    Painted(Vec<Image>),
    Failed(EngineError),
}

/// It is pure, and the one place where a task ends.
pub trait Schedule: Send {
    /// For another plan of the same model. No task may be running.
    fn replan(&mut self, deployment: &Deployment);
    fn take(&mut self, id: TaskId, order: Order);
    /// Forgets a task, and has the ranks release it if they hold it.
    fn cancel(&mut self, id: TaskId);
    /// Whether there is no task, and the ranks have nothing left to do.
    fn is_idle(&self) -> bool;
    /// What has happened to tasks since the last call.
    fn take_updates(&mut self) -> Vec<(TaskId, Update)>;
    /// The next step, if one can go out now. Each must be answered by [`Self::stepped`] in order,
    /// or all by [`Self::interrupted`].
    fn next_work(&mut self) -> Option<Work>;
    fn stepped(&mut self, sampled: Vec<Sampled>);
    /// The ranks have forgotten every task, so those that were running go first, and start over.
    fn interrupted(&mut self);
    /// Fails a task that is known to be at fault, and has the others of the step run alone.
    fn blame(&mut self, tasks: &[TaskId], blame: Blame, cause: &str);
    fn fail_all(&mut self, error: &EngineError);
}

pub fn for_deployment(deployment: &Deployment) -> Box<dyn Schedule> {
    match &deployment.blueprint {
        Blueprint::Decoder(_) => Box::new(Scheduler::new((&deployment.plan).into())),
        Blueprint::Pipeline(pipeline) => {
            Box::new(Easel::new(pipeline.unet_units(), &deployment.plan))
        }
    }
}
