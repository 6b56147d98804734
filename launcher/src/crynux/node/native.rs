//! Runs an examined task on our engine.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crynux_protocol::diffusion::{Image, Safety};

use super::devices::{Devices, Request};
use super::examine::{Candidate, Work};
use crate::crynux::delegate::Delegate;
use crate::crynux::task::{LlmResult, RunError, TaskError};
use crate::crynux::verify::{Features, check_transport};
use crate::engine::{Completion, Engine, EngineError, PlannedModel, TaskEvent};
use crate::imagegen::{GeneratedImages, PreparedImageTask};
use crate::util::cancel::{Unfinished, block_unless};

pub struct Answer {
    pub output: Output,
    /// All that decided the result, some of which is known only afterwards.
    pub features: Features,
    /// How long the task waited for ranks to start and load.
    pub loading: Duration,
    /// How long it took besides.
    pub running: Duration,
}

pub enum Output {
    Text(LlmResult, Completion),
    Images(GeneratedImages),
}

/// Who shares the devices with a task, and when it must give way.
pub struct Context<'a> {
    pub devices: &'a mut Devices,
    pub delegate: Option<&'a mut Delegate>,
    pub may_unload_delegate: bool,
    /// A cancel ends the task, and leaves the model loaded.
    pub cancelled: &'a dyn Fn() -> bool,
}

impl Work {
    pub fn model(&self) -> &Arc<PlannedModel> {
        match self {
            Self::Text(opened, _) => opened.1.base.model.planned(),
            Self::Images(_, prepared) => prepared.model.planned(),
        }
    }

    /// Whether it runs under `planned` as it would with the devices to itself.
    fn fits(&self, planned: &Arc<PlannedModel>) -> bool {
        match self {
            Self::Text(opened, prepared) => {
                let (model, job) = (&opened.1.base.model, prepared.job());
                model.planned_as(planned).room_for(job) >= model.room_for(job)
            }
            Self::Images(_, prepared) => {
                let (plan, wanted) = (&planned.deployment.plan, prepared.model.plan());
                plan.context >= wanted.context
                    && plan.is_data_parallel() == wanted.is_data_parallel()
            }
        }
    }
}

/// `None` if it does not fit beside the delegate, which may not be unloaded.
pub fn run(candidate: &Candidate, context: Context) -> Result<Option<Answer>, TaskError> {
    let Context { devices, delegate, may_unload_delegate, cancelled } = context;
    let (work, has_delegate, started) = (&candidate.work, delegate.is_some(), Instant::now());
    let suffices = &|planned: &_| work.fits(planned);
    let request = Request { model: work.model(), suffices, may_unload_delegate };
    let Some((engine, planned)) = devices.acquire(&request, delegate)? else { return Ok(None) };

    let generated = generate(work, engine, &planned, cancelled)?.and_then(|generated| {
        if has_delegate {
            check_transport(&planned.deployment.plan, generated.completion().status.nccl)?;
        }
        Ok(generated)
    });
    let generated =
        generated.inspect_err(|error| devices.on_error(error)).map_err(RunError::from)?;
    let admitted = generated.completion().admitted;
    let (output, features) = match (work, generated) {
        (Work::Text(opened, prepared), Generated::Tokens(completion)) => {
            let result = opened.1.result(prepared, &completion)?;
            let features = candidate.comparable.as_ref().map(|(_, task)| task.features.clone());
            let features = features.unwrap_or_default().ending_in(&result);
            (Output::Text(result, completion), features)
        }
        (Work::Images(request, prepared), Generated::Images(images)) => {
            check_safety(&images.completion.images, has_delegate)?;
            (Output::Images(images), Features::of_images(request, &placed(prepared, &planned)))
        }
        _ => unreachable!("a task generates what it asks for"),
    };
    let running = candidate.preparation + admitted.elapsed();
    Ok(Some(Answer {
        output,
        features,
        loading: admitted.saturating_duration_since(started),
        running,
    }))
}

enum Generated {
    Tokens(Completion),
    Images(GeneratedImages),
}

impl Generated {
    fn completion(&self) -> &Completion {
        match self {
            Self::Tokens(completion) | Self::Images(GeneratedImages { completion, .. }) => {
                completion
            }
        }
    }
}

fn generate(
    work: &Work,
    engine: &Engine,
    planned: &Arc<PlannedModel>,
    cancelled: &dyn Fn() -> bool,
) -> Result<Result<Generated, EngineError>, Unfinished> {
    block_unless(cancelled, async {
        match work {
            Work::Text(opened, prepared) => {
                let model = opened.1.base.model.planned_as(planned);
                let mut task = engine.submit(&model, prepared.request.clone().take_request())?;
                loop {
                    if let TaskEvent::Ended(outcome) = poll_fn(|it| task.poll_event(it)).await {
                        return outcome.map(Generated::Tokens);
                    }
                }
            }
            Work::Images(_, prepared) => {
                let running = placed(prepared, planned).submit(engine)?;
                running.finish_async().await.map(Generated::Images)
            }
        }
    })
}

fn placed(prepared: &PreparedImageTask, planned: &Arc<PlannedModel>) -> PreparedImageTask {
    PreparedImageTask { job: prepared.job.clone(), model: prepared.model.planned_as(planned) }
}

fn check_safety(images: &[Image], has_delegate: bool) -> Result<(), TaskError> {
    // A close call could go the other way on the stock worker, and black is far from any image.
    if has_delegate && images.iter().any(|image| image.safety != Safety::Clear) {
        return Err(TaskError::execution("the safety checker has flagged an image, or nearly"));
    }
    // An error would only add a restart.
    if images.iter().all(Image::is_flagged) {
        tracing::warn!(
            "the safety checker has turned every image black, so the node will drop the result"
        );
    }
    Ok(())
}

impl From<Unfinished> for TaskError {
    fn from(unfinished: Unfinished) -> Self {
        Self::execution(unfinished)
    }
}
