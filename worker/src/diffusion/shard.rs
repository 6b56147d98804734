//! A rank's shard of an image pipeline, and the tasks in flight on it.

use std::collections::HashMap;

use crynux_protocol::diffusion::{
    Component, Image, ImageJob, ImageOutput, ImageWork, Pipeline, Safety,
};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::progress::ProgressRecord;
use crynux_protocol::step::TaskId;
use tch::{Kind, Tensor};

use super::denoise::DenoiseState;
use super::graph::UnetGraph;
use super::noise::NoiseGenerator;
use super::prompts::{self, Prompts};
use super::stage::Stage;
use super::unet::Inputs;
use super::{safety_checker, vae};
use crate::collective::Group;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::host_memory::{bytes, bytes_mut};
use crate::sys::torch::with_tf32_convolutions;

pub struct PipelineShard {
    /// Declared before `stage`, so that no graph outlasts the weights that it reads.
    unet_graph: UnetGraph,
    stage: Stage,
    /// Which image of each data-parallel round is this rank's.
    image_offset: usize,
    tasks: HashMap<TaskId, DiffusionTask>,
    _single_thread: SingleThreadGuard,
}

struct DiffusionTask {
    job: ImageJob,
    /// The shape of the latents.
    shape: [i64; 4],
    /// Present on a rank that holds some of the UNet.
    denoising: Option<Denoising>,
}

struct Denoising {
    prompts: Prompts,
    /// See [`Inputs::scalars`].
    scalars: Tensor,
    noise_generator: NoiseGenerator,
    /// Only the rank with the UNet's last block advances it.
    state: Option<DenoiseState>,
}

/// Keeps libtorch on one thread. Its CPU kernels divide their sums among threads, and a rank's
/// thread count depends on the number of ranks, so the pixels would too.
struct SingleThreadGuard(Device);

impl SingleThreadGuard {
    fn on(device: Device) -> Self {
        tch::set_num_threads(1);
        Self(device)
    }
}

impl Drop for SingleThreadGuard {
    fn drop(&mut self) {
        tch::set_num_threads(self.0.threads() as i32);
    }
}

impl PipelineShard {
    pub fn load(
        device: Device,
        request: &LoadRequest<Pipeline>,
        progress: &ProgressRecord,
    ) -> Result<Self> {
        Ok(Self {
            _single_thread: SingleThreadGuard::on(device),
            unet_graph: UnetGraph::default(),
            stage: Stage::load(device, request, progress)?,
            image_offset: if request.plan.is_data_parallel() { request.rank } else { 0 },
            tasks: HashMap::new(),
        })
    }

    pub fn weight_bytes(&self) -> u64 {
        self.stage.weight_bytes()
    }

    /// Runs one piece of a task's work. It waits for the device only if there is output to return.
    pub fn run(
        &mut self,
        group: &Group,
        id: TaskId,
        work: &ImageWork,
    ) -> Result<Option<ImageOutput>> {
        let (first, step) = match work {
            ImageWork::Begin(job) => {
                self.tasks.insert(id, DiffusionTask::begin(&self.stage, group, job)?);
                return Ok(None);
            }
            ImageWork::Denoise { first, step, latents } => (first, Some((*step, latents))),
            ImageWork::Finish { first } => (first, None),
        };
        let task = self.tasks.get_mut(&id).ok_or_else(|| Error::fault("the task has not begun"))?;
        let image = first + self.image_offset;
        match step {
            _ if image >= task.job.images => Ok(None),
            Some((step, latents)) => {
                if step == 0 {
                    task.start(&self.stage, group, image)?;
                }
                task.denoise(&self.stage, group, &mut self.unet_graph, step, latents.as_deref())
            }
            None => task.finish(&self.stage, group, image),
        }
    }

    pub fn release(&mut self, task: TaskId) -> Result<()> {
        self.tasks.remove(&task);
        self.stage.device.release_cached_memory()
    }

    /// Forgets every task and graph, and keeps the weights.
    pub fn end_generation(&mut self) {
        self.tasks.clear();
        self.unet_graph = UnetGraph::default();
    }
}

impl DiffusionTask {
    fn begin(stage: &Stage, group: &Group, job: &ImageJob) -> Result<Self> {
        let pipeline = &stage.pipeline;
        let [rows, columns] = [job.height, job.width].map(|it| it / pipeline.pixels_per_latent());
        let shape = [1, pipeline.unet.latent_channels, rows, columns].map(|size| size as i64);
        let denoising = |prompts| -> Result<Denoising> {
            let (height, width) = (job.height as f32, job.width as f32);
            let guidance = (job.guidance - 1.0) as f32 * 1000.0;
            // The sizes are the original's, the corner of the crop, and the target's.
            let scalars = [0.0, guidance, height, width, 0.0, 0.0, height, width];
            let scalars = Tensor::f_from_slice(&scalars)?.f_to(stage.device.torch())?;
            Ok(Denoising {
                prompts,
                scalars,
                noise_generator: NoiseGenerator::new(job, shape, stage.kind)?,
                state: None,
            })
        };
        let denoising = prompts::encode(stage, group, job)?.map(denoising).transpose()?;
        Ok(Self { job: job.clone(), shape, denoising })
    }

    fn start(&mut self, stage: &Stage, group: &Group, image: usize) -> Result<()> {
        if let Some(Denoising { noise_generator, state, .. }) = &mut self.denoising {
            noise_generator.seek(group, image)?;
            *state = Some(DenoiseState::new(&self.job, &noise_generator.next(stage.device)?)?);
        }
        Ok(())
    }

    fn denoise(
        &mut self,
        stage: &Stage,
        group: &Group,
        unet_graph: &mut UnetGraph,
        index: usize,
        returned: Option<&[u8]>,
    ) -> Result<Option<ImageOutput>> {
        let Some(Denoising { prompts, scalars, noise_generator, state }) = &mut self.denoising
        else {
            return Ok(None);
        };
        let both = state.as_mut().zip(self.job.steps.get(index));
        let (state, step) =
            both.ok_or_else(|| Error::fault("a denoising step came out of order"))?;
        let has_first_block = stage.holds(stage.pipeline.unet_units().start);
        if let Some(returned) = returned.filter(|_| has_first_block) {
            state.latents = from_bytes(returned, self.shape)?.f_to(stage.device.torch())?;
        }
        let _ = scalars.f_narrow(0, 0, 1)?.f_fill_(step.timestep)?;
        let inputs = Inputs {
            latents: state.latents.f_mul_scalar(step.input_scale)?,
            scalars: scalars.shallow_clone(),
            context: prompts.context.shallow_clone(),
            pooled: prompts.pooled.as_ref().map(Tensor::shallow_clone),
        };
        let Some(predictions) = unet_graph.run(stage, group, &inputs)? else { return Ok(None) };
        let noise = step.noise.map(|_| noise_generator.next(stage.device)).transpose()?;
        state.advance(step, &predictions, noise)?;
        if has_first_block || index + 1 == self.job.steps.len() {
            return Ok(None);
        }
        Ok(Some(ImageOutput::Latents(to_bytes(&state.latents)?)))
    }

    fn finish(
        &mut self,
        stage: &Stage,
        group: &Group,
        index: usize,
    ) -> Result<Option<ImageOutput>> {
        let (pipeline, vae_unit) = (&stage.pipeline, stage.pipeline.unet_units().end);
        let state = self.denoising.as_mut().and_then(|denoising| denoising.state.take());
        let latents = match state {
            _ if stage.units.end < vae_unit => return Ok(None),
            _ if stage.units.start >= vae_unit => stage.receive(group, &self.shape, Kind::Float)?,
            Some(state) => state.latents,
            None => return Err(Error::fault("there is no denoised image to decode")),
        };
        let decoded = match stage.module(group, Component::Vae) {
            // A float16 pipeline upcasts its VAE for the range, and TF32 has all of float16's
            // digits.
            Some(root) if stage.kind == Kind::Half && pipeline.vae.upcasts => {
                with_tf32_convolutions(|| vae::decode(&root, &pipeline.vae, &latents))?
            }
            Some(root) => vae::decode(&root, &pipeline.vae, &latents)?,
            None if stage.units.end == vae_unit => {
                return stage.send(group, &latents).map(|()| None);
            }
            None => {
                let edges = [2, 3].map(|at| self.shape[at] * pipeline.pixels_per_latent() as i64);
                stage.receive(group, &[1, edges[0], edges[1], 3], Kind::Float)?
            }
        };
        let checker = stage.module(group, Component::SafetyChecker).zip(pipeline.checker.as_ref());
        if pipeline.has_checker() && checker.is_none() {
            stage.send(group, &latents)?;
            return stage.send(group, &decoded).map(|()| None);
        }

        if !is_finite(&latents)? || !is_finite(&decoded)? {
            return Ok(Some(ImageOutput::NotFinite));
        }
        let pixels = vae::quantise(&decoded)?;
        let verdict = match checker.filter(|_| self.job.checks_safety) {
            Some((root, checker)) => safety_checker::check_safety(&root, checker, &pixels)?,
            None => Some(Safety::Clear),
        };
        let Some(safety) = verdict else { return Ok(Some(ImageOutput::NotFinite)) };
        let is_flagged = safety == Safety::Flagged;
        let rgb = if is_flagged { vec![0; pixels.numel()] } else { bytes(&pixels).to_vec() };
        Ok(Some(ImageOutput::Image(Image { index, rgb, safety, latents: to_bytes(&latents)? })))
    }
}

fn is_finite(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.f_isfinite()?.f_all()?.f_int64_value(&[])? != 0)
}

fn to_bytes(latents: &Tensor) -> Result<Vec<u8>> {
    Ok(bytes(&latents.f_to(tch::Device::Cpu)?.f_contiguous()?).to_vec())
}

fn from_bytes(given: &[u8], shape: [i64; 4]) -> Result<Tensor> {
    let mut latents = Tensor::f_empty(shape, (Kind::Float, tch::Device::Cpu))?;
    let target = bytes_mut(&mut latents);
    if target.len() != given.len() {
        return Err(Error::fault("the latents are of another size"));
    }
    target.copy_from_slice(given);
    Ok(latents)
}
