//! What a front end asks of an image pipeline.

use crynux_protocol::description::DType;
use serde_json::{Map, Value};

use super::{ImageSize, SamplerKind};

pub const MAX_IMAGES: usize = 10;
pub const MAX_STEPS: usize = 100;
pub const MAX_SEED: usize = (1 << 31) - 1;
pub const MAX_GUIDANCE: f64 = 20.0;

/// Each scheduler's short name, and its class in diffusers.
const SCHEDULERS: [(SamplerKind, &str, &str); 3] = [
    (SamplerKind::DpmSolverMultistep, "dpm-solver", "DPMSolverMultistepScheduler"),
    (SamplerKind::EulerAncestral, "euler-ancestral", "EulerAncestralDiscreteScheduler"),
    (SamplerKind::Lcm, "lcm", "LCMScheduler"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct ImageRequest {
    pub spec: PipelineSpec,
    pub prompt: String,
    pub negative_prompt: String,
    pub size: ImageSize,
    pub steps: usize,
    pub seed: u64,
    pub images: usize,
    pub checks_safety: bool,
    pub guidance: f64,
    pub scheduler: SchedulerSpec,
}

/// Everything that decides which weights are loaded. A name is a hub id or a path.
#[derive(Clone, Debug, PartialEq)]
pub struct PipelineSpec {
    pub base: String,
    pub variant: Option<String>,
    pub dtype: DType,
    pub unet: Option<String>,
    pub vae: Option<String>,
    pub lora: Option<Lora>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub model: String,
    /// Needed only if the model has several files.
    pub file: Option<String>,
    pub strength: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SchedulerSpec {
    pub method: SamplerKind,
    /// Overrides of the model's own scheduler config. None of them is null.
    pub args: Map<String, Value>,
}

impl PipelineSpec {
    /// No `dtype` means float16 on GPUs and float32 on the CPU. Float16 loads the `fp16` variant
    /// where the model has one.
    pub fn new(base: &str, dtype: Option<DType>, is_cuda: bool) -> Self {
        let dtype = dtype.unwrap_or(if is_cuda { DType::Float16 } else { DType::Float32 });
        let variant = (dtype == DType::Float16).then(|| "fp16".into());
        Self { base: base.into(), variant, dtype, unet: None, vae: None, lora: None }
    }
}

impl SchedulerSpec {
    /// The names that the command line and the server take.
    pub fn short_names() -> [&'static str; SCHEDULERS.len()] {
        SCHEDULERS.map(|(_, short, _)| short)
    }

    /// Finds a scheduler by its short name or by its class in diffusers.
    pub fn named(name: &str) -> Option<Self> {
        let found = SCHEDULERS.iter().find(|&&(_, short, class)| name == short || name == class);
        found.map(|&(method, ..)| method.into())
    }

    pub fn class_name(&self) -> &'static str {
        SCHEDULERS.iter().find(|it| it.0 == self.method).expect("every method is listed").2
    }
}

/// The scheduler with the model's own config.
impl From<SamplerKind> for SchedulerSpec {
    fn from(method: SamplerKind) -> Self {
        Self { method, args: Map::new() }
    }
}
