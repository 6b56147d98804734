//! What a pipeline was trained for, as far as its configurations say.

use std::path::Path;

use serde_json::Value;

use super::PipelineConfig;
use crate::crynux::task::image_task::{ImageSize, ImageTask, PipelineSpec, Scheduler};
use crate::util::{python_json, text_file};

const CONFIG_LIMIT: u64 = 16 << 20;

/// The defaults for a user's own prompt. A Crynux task has the schema's.
#[derive(Clone, Debug)]
pub struct PipelineDefaults {
    pub size: ImageSize,
    pub scheduler: Scheduler,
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
            // The mark of the turbo models.
            "EulerAncestralDiscreteScheduler" if config["timestep_spacing"] == "trailing" => {
                (class, 4, 0.0)
            }
            _ => (class, 25, if pipeline.is_xl() { 5.0 } else { 7.5 }),
        };
        Self {
            size: ImageSize::new(side, side).unwrap_or_default(),
            scheduler: Scheduler::named(scheduler).unwrap_or_default(),
            steps,
            guidance,
        }
    }

    /// One image, with the safety checker.
    pub fn task(self, recipe: PipelineSpec, prompt: String, seed: u64) -> ImageTask {
        let Self { size, scheduler, steps, guidance } = self;
        ImageTask {
            recipe,
            prompt,
            negative_prompt: String::new(),
            size,
            steps,
            seed,
            images: 1,
            checks_safety: true,
            guidance,
            scheduler,
            idle_fields: Vec::new(),
        }
    }
}

/// What is wrong with a file is told by whoever needs it.
fn json(path: &Path) -> Value {
    let text = text_file::read(path, CONFIG_LIMIT).unwrap_or_default();
    python_json::parse(&text).unwrap_or_default()
}
