//! What a pipeline was trained for, as far as its configurations say.

use std::path::Path;

use serde_json::Value;

use super::{ImageRequest, ImageSize, PipelineConfig, PipelineSpec, SamplerKind, SchedulerSpec};
use crate::util::{python_json, text_file};

const MAX_CONFIG_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct PipelineDefaults {
    pub size: ImageSize,
    pub scheduler: SchedulerSpec,
    pub steps: usize,
    pub guidance: f64,
}

impl PipelineDefaults {
    pub(super) fn of(PipelineConfig { sources, pipeline, .. }: &PipelineConfig) -> Self {
        let latents =
            json(&sources.base.join("unet/config.json"))["sample_size"].as_u64().unwrap_or(0);
        let side = i128::from(latents) * pipeline.pixels_per_latent() as i128;
        let config = json(&sources.base.join("scheduler/scheduler_config.json"));
        let class = config["_class_name"].as_str().unwrap_or_default();
        let (scheduler, steps, guidance) = match class {
            _ if pipeline.takes_guidance_embedding() => ("lcm", 4, 8.0),
            "LCMScheduler" => (class, 4, 1.0),
            // Turbo models are configured this way.
            "EulerAncestralDiscreteScheduler" if config["timestep_spacing"] == "trailing" => {
                (class, 4, 0.0)
            }
            _ => (class, 25, if pipeline.is_xl() { 5.0 } else { 7.5 }),
        };
        Self {
            size: ImageSize::new(side, side).unwrap_or_default(),
            scheduler: SchedulerSpec::named(scheduler)
                .unwrap_or(SamplerKind::DpmSolverMultistep.into()),
            steps,
            guidance,
        }
    }

    /// A request for one image, with the safety checker on.
    pub fn request(self, spec: PipelineSpec, prompt: String, seed: u64) -> ImageRequest {
        let Self { size, scheduler, steps, guidance } = self;
        ImageRequest {
            spec,
            prompt,
            negative_prompt: String::new(),
            size,
            steps,
            seed,
            images: 1,
            checks_safety: true,
            guidance,
            scheduler,
        }
    }
}

/// A broken file reads as null. The code that depends on the file reports the error.
fn json(path: &Path) -> Value {
    let text = text_file::read(path, MAX_CONFIG_BYTES).unwrap_or_default();
    python_json::parse(&text).unwrap_or_default()
}
