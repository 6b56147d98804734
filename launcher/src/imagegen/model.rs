//! An image pipeline by name: its files, its plan and its text side, ready for tasks.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crynux_protocol::diffusion::{ImageJob, Pipeline};
use crynux_protocol::plan::Plan;

use super::{PipelineDefaults, Prompter, RunningImageTask, Schedule, samplers};
use crate::crynux::task::TaskError;
use crate::crynux::task::image_task::{ImageSize, ImageTask, PipelineSpec};
use crate::devices::Machine;

use crate::engine::{Engine, Model};
use crate::models::FileSet;
use crate::models::diffusion::{Sources, describe, locate};
use crate::models::hub::{self, HubError, HubOptions, Need, Part};
use crate::planner::{self, PlanError, PlanOptions};
use crate::text::llm::{OpenError, RunError};

/// A pipeline as its configurations describe it. None of its weights need be there.
pub struct PipelineConfig {
    pub recipe: PipelineSpec,
    pub sources: Sources,
    pub pipeline: Pipeline,
    settings: FileSet,
}

impl PipelineConfig {
    pub fn fetch(recipe: &PipelineSpec, hub: &HubOptions) -> Result<Self, OpenError> {
        Self::with(recipe, Need::Config, hub)
    }

    /// Fetches the weights too.
    pub fn complete(&self, hub: &HubOptions) -> Result<Self, OpenError> {
        Self::with(&self.recipe, Need::Model, hub)
    }

    fn with(recipe: &PipelineSpec, need: Need, hub: &HubOptions) -> Result<Self, OpenError> {
        let sources = sources(recipe, need, hub)?;
        let listed = sources.clone();
        let settings = FileSet::of_settings(move || settings_files(&listed));
        Ok(Self { recipe: recipe.clone(), pipeline: describe(&sources)?, sources, settings })
    }

    /// For a complete outline whose variant a person has typed, and so may have misspelt.
    pub fn warn_of_absent_variant(&self) {
        let (PipelineSpec { base, variant, .. }, folder) = (&self.recipe, &self.sources.base);
        if let Some(variant) = variant.as_ref().filter(|it| !hub::has_variant(folder, it)) {
            tracing::warn!("{base} has no variant {variant:?}, so its plain weights are used");
        }
    }

    pub fn habits(&self) -> PipelineDefaults {
        PipelineDefaults::of(self)
    }

    pub fn plan(
        &self,
        size: ImageSize,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        planner::plan_pipeline(&self.pipeline, self.recipe.dtype, size.pixels(), machine, options)
    }

    fn schedule(&self, task: &ImageTask) -> Result<Schedule, TaskError> {
        let grain = self.pipeline.pixels_per_latent();
        if [task.size.width(), task.size.height()].iter().any(|side| !side.is_multiple_of(grain)) {
            return Err(TaskError::execution(format_args!(
                "this model's images must have sides that are multiples of {grain}"
            )));
        }
        let (folder, scheduler) = (&self.sources.base, &task.scheduler);
        samplers::schedule(folder, scheduler.method, &scheduler.args, task.steps).map_err(|error| {
            TaskError::execution(error).summarised("the scheduler cannot run with these arguments")
        })
    }
}

fn settings_files(sources: &Sources) -> Vec<PathBuf> {
    let mut files = hub::pipeline_settings_files(&sources.base);
    files.extend(sources.unet.iter().chain(&sources.vae).map(|it| it.join("config.json")));
    files.retain(|path| path.is_file());
    files
}

fn sources(recipe: &PipelineSpec, need: Need, hub: &HubOptions) -> Result<Sources, HubError> {
    let PipelineSpec { base, variant, dtype: _, unet, vae, lora } = recipe;
    let fetch = |model: &str, part: Part<'_>| hub::fetch_part(model, part, need, hub);
    let network = |name: &Option<String>| {
        name.as_deref().map(|name| fetch(name, Part::Network { variant: None })).transpose()
    };
    // It is the smallest, so a wrong name is found before the rest is downloaded.
    let lora = lora.as_ref().filter(|_| need == Need::Model).map(|lora| {
        let file = fetch(&lora.model, Part::Lora { file: lora.file.as_deref() });
        file.map(|file| (file, lora.strength))
    });
    Ok(Sources {
        lora: lora.transpose()?,
        base: fetch(base, Part::Pipeline { variant: variant.as_deref() })?,
        variant: variant.clone(),
        unet: network(unet)?,
        vae: network(vae)?,
    })
}

pub struct ImageModel {
    pub outline: PipelineConfig,
    pub files: FileSet,
    /// It has room for the size that it was opened with.
    pub model: Arc<Model<Pipeline>>,
    /// The latest plan for a larger image, which may need a split that others should not pay for.
    larger: Mutex<Option<Arc<Model<Pipeline>>>>,
    machine: Machine,
    options: PlanOptions,
    /// Read on first use, by when the ranks are already starting.
    prompter: OnceLock<Result<Prompter, TaskError>>,
}

/// A task that is ready for the engine.
pub struct PreparedImageTask {
    pub job: ImageJob,
    pub model: Arc<Model<Pipeline>>,
}

impl ImageModel {
    /// Plans the pipeline and checks its files. What cannot fit is refused before any weights
    /// are downloaded.
    pub fn open(
        outline: &PipelineConfig,
        size: ImageSize,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        outline.plan(size, machine, options)?;
        let mut outline = outline.complete(hub)?;
        let weights = locate(&mut outline.pipeline, &outline.sources)?;
        let (pipeline, dtype) = (outline.pipeline.clone(), outline.recipe.dtype);
        Ok(Self {
            files: outline.settings.clone().with_weights(&weights),
            model: Model::of_pipeline(pipeline, weights, dtype, size.pixels(), machine, options)?,
            outline,
            larger: Mutex::default(),
            machine: machine.clone(),
            options: options.clone(),
            prompter: OnceLock::new(),
        })
    }

    /// The same for a task, whose scheduler is checked before the weights too.
    pub fn for_task(
        task: &ImageTask,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, TaskError> {
        let outline = PipelineConfig::fetch(&task.recipe, hub)?;
        outline.schedule(task)?;
        Ok(Self::open(&outline, task.size, machine, options, hub)?)
    }

    /// Whether the recipe comes to these very files. A download may have moved a name.
    pub fn follows(&self, recipe: &PipelineSpec, hub: &HubOptions) -> bool {
        self.outline.recipe == *recipe
            && sources(recipe, Need::Model, hub).is_ok_and(|now| now == self.outline.sources)
            && self.files.check().is_ok()
    }

    pub fn prompter(&self) -> Result<&Prompter, TaskError> {
        let PipelineConfig { sources, pipeline, .. } = &self.outline;
        let load = || {
            Prompter::load(&sources.base, pipeline.is_xl()).map_err(|error| {
                TaskError::execution(error).summarised("the model's tokenizer cannot be used")
            })
        };
        self.prompter.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn prepare(&self, task: &ImageTask) -> Result<PreparedImageTask, TaskError> {
        let (pipeline, model) = (&self.outline.pipeline, self.model_for(task.size)?);
        let Schedule { initial_sigma, strides } = self.outline.schedule(task)?;
        // As in diffusers: a UNet that is told the guidance has learned to apply it.
        let is_guided = task.guidance > 1.0 && !pipeline.takes_guidance_embedding();
        let prompts = self.prompter()?.condition(&task.prompt, &task.negative_prompt, is_guided);
        let (prompt, negative) = prompts
            .map_err(|error| TaskError::execution(error).summarised("a prompt cannot be used"))?;
        let job = ImageJob {
            width: task.size.width(),
            height: task.size.height(),
            images: task.images,
            seed: task.seed,
            prompt,
            negative,
            guidance: task.guidance,
            initial_sigma,
            steps: strides,
            checks_safety: task.checks_safety && pipeline.has_checker(),
        };
        // The tokenizers and the scheduler's settings have been read only now.
        self.files.check_settings().map_err(OpenError::from)?;
        Ok(PreparedImageTask { job, model })
    }

    fn model_for(&self, size: ImageSize) -> Result<Arc<Model<Pipeline>>, OpenError> {
        let mut larger = self.larger.lock().unwrap_or_else(PoisonError::into_inner);
        let mut known = std::iter::once(&self.model).chain(larger.as_ref());
        if let Some(model) = known.find(|model| model.plan().context >= size.pixels()) {
            return Ok(model.clone());
        }
        let (pipeline, weights) = (self.model.description().clone(), self.model.weights().clone());
        let (dtype, pixels) = (self.model.plan().dtype, size.pixels());
        let model =
            Model::of_pipeline(pipeline, weights, dtype, pixels, &self.machine, &self.options)?;
        Ok(larger.insert(model).clone())
    }
}

impl PreparedImageTask {
    pub fn submit(self, engine: &Engine) -> Result<RunningImageTask, RunError> {
        Ok(RunningImageTask::start(engine, &self.model, self.job)?)
    }
}
