//! diffusers' schedulers, each step of which is a linear sum that is known before the task starts.

mod config;
mod dpm_solver;
mod euler;
mod lcm;
mod noise_schedule;

use std::path::Path;

use crynux_protocol::diffusion::DenoiseStep;
use serde_json::{Map, Value};

use super::FileError;
use config::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    DpmSolverMultistep,
    EulerAncestral,
    Lcm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    pub initial_sigma: f64,
    pub strides: Vec<DenoiseStep>,
}

#[derive(Debug, thiserror::Error)]
pub enum ScheduleError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the scheduler's {name} must be {wanted}, not {found}")]
    Invalid { name: &'static str, wanted: String, found: String },
    #[error("the scheduler does not support {0}")]
    Unsupported(&'static str),
    #[error("the scheduler cannot take {0} steps with these settings")]
    Steps(usize),
    #[error("LCM takes at most its {distilled} original_inference_steps, and not {steps} steps")]
    PastDistilled { steps: usize, distilled: usize },
    #[error("the scheduler's settings give step {0} no finite result")]
    NotFinite(usize),
}

/// `folder` is the pipeline's, and `args` outrank its scheduler's config unless they are null.
pub fn schedule(
    folder: &Path,
    method: Method,
    args: &Map<String, Value>,
    steps: usize,
) -> Result<Schedule, ScheduleError> {
    let settings = Settings::load(folder, method, args)?;
    if steps == 0 {
        return Err(ScheduleError::Steps(steps));
    }
    let schedule = match method {
        Method::DpmSolverMultistep => dpm_solver::schedule(&settings, steps),
        Method::EulerAncestral => euler::schedule(&settings, steps),
        Method::Lcm => lcm::schedule(&settings, steps),
    }?;
    // diffusers finds its place by the first timestep, and runs off the end if that comes twice.
    match schedule.strides.as_slice() {
        [] => return Err(ScheduleError::Steps(steps)),
        [first, second, ..] if first.timestep == second.timestep => {
            return Err(ScheduleError::Steps(steps));
        }
        _ => {}
    }
    match schedule.strides.iter().position(|stride| !is_finite(stride)) {
        Some(index) => Err(ScheduleError::NotFinite(index + 1)),
        None => Ok(schedule),
    }
}

fn is_finite(stride: &DenoiseStep) -> bool {
    let single = [stride.timestep, stride.input_scale, stride.kept];
    let noise = stride.noise.map(|noise| noise.factor);
    let factors = single.iter().chain(&stride.estimate).chain(&stride.from_estimates);
    factors.chain(&noise).all(|factor| factor.is_finite())
}
