//! diffusers' schedulers, as coefficients: each denoising step is a linear combination that is
//! computed here, so ranks know nothing of samplers.

mod config;
mod dpm_solver;
mod euler;
mod lcm;
mod noise_schedule;

use std::path::Path;

use crynux_protocol::diffusion::DenoiseStep;
use serde_json::{Map, Value};

use super::FileError;
use config::SchedulerConfig;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplerKind {
    DpmSolverMultistep,
    EulerAncestral,
    Lcm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    pub initial_sigma: f64,
    pub steps: Vec<DenoiseStep>,
}

#[derive(Debug, thiserror::Error)]
pub enum ScheduleError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the scheduler's {name} must be {expected}, not {found}")]
    Invalid { name: &'static str, expected: String, found: String },
    #[error("the scheduler does not support {0}")]
    Unsupported(&'static str),
    #[error("the scheduler cannot take {0} steps with these settings")]
    Steps(usize),
    #[error("LCM cannot take {steps} steps, since its original_inference_steps is {distilled}")]
    TooManyLcmSteps { steps: usize, distilled: usize },
    #[error("the scheduler's settings give step {0} no finite result")]
    NotFinite(usize),
}

/// `folder` is the pipeline's, and `args` override its scheduler's config unless they are null.
pub fn schedule(
    folder: &Path,
    method: SamplerKind,
    args: &Map<String, Value>,
    steps: usize,
) -> Result<Schedule, ScheduleError> {
    let config = SchedulerConfig::load(folder, method, args)?;
    if steps == 0 {
        return Err(ScheduleError::Steps(steps));
    }
    let schedule = match method {
        SamplerKind::DpmSolverMultistep => dpm_solver::schedule(&config, steps),
        SamplerKind::EulerAncestral => euler::schedule(&config, steps),
        SamplerKind::Lcm => lcm::schedule(&config, steps),
    }?;
    // diffusers finds its step index by the first timestep, and runs off the end if that timestep
    // is repeated.
    match schedule.steps.as_slice() {
        [] => return Err(ScheduleError::Steps(steps)),
        [first, second, ..] if first.timestep == second.timestep => {
            return Err(ScheduleError::Steps(steps));
        }
        _ => {}
    }
    match schedule.steps.iter().position(|step| !is_finite(step)) {
        Some(index) => Err(ScheduleError::NotFinite(index + 1)),
        None => Ok(schedule),
    }
}

fn is_finite(step: &DenoiseStep) -> bool {
    let single = [step.timestep, step.input_scale, step.kept];
    let noise = step.noise.map(|noise| noise.factor);
    let factors = single.iter().chain(&step.estimate).chain(&step.from_estimates);
    factors.chain(&noise).all(|factor| factor.is_finite())
}
