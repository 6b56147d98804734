//! A rank's part of the UNet's step as one CUDA graph, with what it sends and receives.
//!
//! The graph has inputs of its own, so every task of one shape replays it. It holds a step's
//! memory, so only the latest shape's is kept.

use tch::Tensor;

use super::stage::Stage;
use super::unet::{self, Inputs};
use crate::collective::{Group, Traffic};
use crate::error::Result;
use crate::sys::torch::{Capture, Graph};

#[derive(Default)]
pub struct Replayer {
    /// Of the latents and the context, in the last step.
    shape: [Vec<i64>; 2],
    recording: Option<Recording>,
}

struct Recording {
    inputs: Inputs,
    predictions: Option<Tensor>,
    graph: Graph,
    traffic: Traffic,
}

impl Replayer {
    /// Like [`unet::run`], but the predictions last only until the next step.
    pub fn run(&mut self, stage: &Stage, group: &Group, inputs: &Inputs) -> Result<Option<Tensor>> {
        if stage.device.stream().is_none() {
            return unet::run(stage, group, inputs);
        }
        let shape = [inputs.latents.size(), inputs.context.size()];
        if shape != self.shape {
            stage.device.synchronize()?;
            *self = Self { shape, recording: None };
            stage.device.release_cached_memory()?;
            // cuDNN and cuBLAS choose kernels and take workspaces at first, which no capture allows.
            return unet::run(stage, group, inputs);
        }
        let recording = match &mut self.recording {
            Some(recording) => recording,
            none => none.insert(Recording::capture(stage, group, inputs)?),
        };
        recording.replay(group, inputs)
    }
}

impl Recording {
    /// Runs no step on the card.
    fn capture(stage: &Stage, group: &Group, like: &Inputs) -> Result<Self> {
        // A capture cannot reclaim what the eager step left cached.
        stage.device.release_cached_memory()?;
        let inputs = Inputs {
            latents: like.latents.f_empty_like()?,
            numbers: like.numbers.f_empty_like()?,
            context: like.context.f_empty_like()?,
            pooled: like.pooled.as_ref().map(Tensor::f_empty_like).transpose()?,
        };
        let capture = Capture::begin(None)?;
        group.begin_capture();
        let predictions = unet::run(stage, group, &inputs);
        let traffic = group.end_capture();
        Ok(Self { predictions: predictions?, graph: capture.end()?, inputs, traffic })
    }

    fn replay(&mut self, group: &Group, inputs: &Inputs) -> Result<Option<Tensor>> {
        self.inputs.latents.f_copy_(&inputs.latents)?;
        self.inputs.numbers.f_copy_(&inputs.numbers)?;
        self.inputs.context.f_copy_(&inputs.context)?;
        if let Some((own, pooled)) = self.inputs.pooled.as_mut().zip(inputs.pooled.as_ref()) {
            own.f_copy_(pooled)?;
        }
        group.before_replay(&self.traffic)?;
        self.graph.replay()?;
        Ok(self.predictions.as_ref().map(Tensor::shallow_clone))
    }
}
