//! A rank's part of the UNet's step as one CUDA graph, with what it sends and receives.
//!
//! The graph has inputs of its own, so every task of one shape replays it. It holds a step's
//! memory, so only the latest shape's is kept.

use tch::Tensor;

use super::stage::Stage;
use super::unet::{self, Inputs};
use crate::collective::{CapturedCollectives, Group};
use crate::error::Result;
use crate::sys::torch::Graph;

#[derive(Default)]
pub struct UnetGraph {
    /// The shapes of the latents and the context in the last step.
    shape: [Vec<i64>; 2],
    captured: Option<CapturedStep>,
}

struct CapturedStep {
    inputs: Inputs,
    predictions: Option<Tensor>,
    graph: Graph,
    collectives: CapturedCollectives,
}

impl UnetGraph {
    /// Like [`unet::run`], but the predictions last only until the next step.
    pub fn run(&mut self, stage: &Stage, group: &Group, inputs: &Inputs) -> Result<Option<Tensor>> {
        if stage.device.stream().is_none() {
            return unet::run(stage, group, inputs);
        }
        let shape = [inputs.latents.size(), inputs.context.size()];
        if shape != self.shape {
            stage.device.synchronize()?;
            *self = Self { shape, captured: None };
            stage.device.release_cached_memory()?;
            // cuDNN and cuBLAS choose kernels and take workspaces on first use, which a capture
            // does not allow.
            return unet::run(stage, group, inputs);
        }
        let captured = match &mut self.captured {
            Some(captured) => captured,
            none => none.insert(CapturedStep::capture(stage, group, inputs)?),
        };
        captured.replay(group, inputs)
    }
}

impl CapturedStep {
    /// Captures the step without running it.
    fn capture(stage: &Stage, group: &Group, like: &Inputs) -> Result<Self> {
        // A capture cannot reclaim what the eager step left cached.
        stage.device.release_cached_memory()?;
        let inputs = Inputs {
            latents: like.latents.f_empty_like()?,
            scalars: like.scalars.f_empty_like()?,
            context: like.context.f_empty_like()?,
            pooled: like.pooled.as_ref().map(Tensor::f_empty_like).transpose()?,
        };
        let capture = group.begin_capture(None)?;
        let predictions = unet::run(stage, group, &inputs)?;
        let (graph, collectives) = group.end_capture(capture)?;
        Ok(Self { predictions, graph, inputs, collectives })
    }

    fn replay(&mut self, group: &Group, inputs: &Inputs) -> Result<Option<Tensor>> {
        self.inputs.latents.f_copy_(&inputs.latents)?;
        self.inputs.scalars.f_copy_(&inputs.scalars)?;
        self.inputs.context.f_copy_(&inputs.context)?;
        if let Some((own, pooled)) = self.inputs.pooled.as_mut().zip(inputs.pooled.as_ref()) {
            own.f_copy_(pooled)?;
        }
        group.before_replay(&self.collectives)?;
        self.graph.replay()?;
        Ok(self.predictions.as_ref().map(Tensor::shallow_clone))
    }
}
