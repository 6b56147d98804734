//! An image pipeline by name: its files, its plan and its tokenizers, ready for requests.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crynux_protocol::diffusion::{ImageJob, Pipeline};
use crynux_protocol::plan::Plan;

use super::{
    ImageRequest, ImageRequestError, ImageSize, PipelineDefaults, PipelineSpec, PromptEncoder,
    PromptError, RunningImageTask, Schedule, samplers,
};
use crate::devices::Machine;
use crate::engine::{Engine, EngineError, Model, OpenError};
use crate::models::FileSet;
use crate::models::diffusion::{PipelinePaths, describe, locate};
use crate::models::hub::{self, DiffusionAsset, FetchScope, HubError, HubOptions};
use crate::planner::{self, PlanError, PlanOptions};

/// A pipeline as its configurations describe it. None of its weights need be there.
pub struct PipelineConfig {
    pub spec: PipelineSpec,
    pub sources: PipelinePaths,
    pub pipeline: Pipeline,
    settings: FileSet,
}

impl PipelineConfig {
    pub fn fetch(spec: &PipelineSpec, hub: &HubOptions) -> Result<Self, OpenError> {
        Self::load(spec, FetchScope::Config, hub)
    }

    pub fn fetch_weights(&self, hub: &HubOptions) -> Result<Self, OpenError> {
        Self::load(&self.spec, FetchScope::Model, hub)
    }

    fn load(spec: &PipelineSpec, need: FetchScope, hub: &HubOptions) -> Result<Self, OpenError> {
        let sources = sources(spec, need, hub)?;
        let listed = sources.clone();
        let settings = FileSet::of_settings(move || settings_files(&listed));
        Ok(Self { spec: spec.clone(), pipeline: describe(&sources)?, sources, settings })
    }

    /// Call it after [`Self::fetch_weights`], for a variant that a person has typed and so may have
    /// misspelt.
    pub fn warn_if_variant_is_missing(&self) {
        let (PipelineSpec { base, variant, .. }, folder) = (&self.spec, &self.sources.base);
        if let Some(variant) = variant.as_ref().filter(|it| !hub::has_variant(folder, it)) {
            tracing::warn!("{base} has no variant {variant:?}, so its plain weights are used");
        }
    }

    pub fn defaults(&self) -> PipelineDefaults {
        PipelineDefaults::of(self)
    }

    pub fn plan(
        &self,
        size: ImageSize,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        planner::plan_pipeline(&self.pipeline, self.spec.dtype, size.pixels(), machine, options)
    }

    fn schedule(&self, request: &ImageRequest) -> Result<Schedule, ImageRequestError> {
        let multiple = self.pipeline.pixels_per_latent();
        if [request.size.width(), request.size.height()]
            .iter()
            .any(|side| !side.is_multiple_of(multiple))
        {
            return Err(ImageRequestError::Size { multiple });
        }
        let (folder, scheduler) = (&self.sources.base, &request.scheduler);
        Ok(samplers::schedule(folder, scheduler.method, &scheduler.args, request.steps)?)
    }
}

fn settings_files(sources: &PipelinePaths) -> Vec<PathBuf> {
    let mut files = hub::pipeline_settings_files(&sources.base);
    files.extend(sources.unet.iter().chain(&sources.vae).map(|it| it.join("config.json")));
    files.retain(|path| path.is_file());
    files
}

fn sources(
    spec: &PipelineSpec,
    need: FetchScope,
    hub: &HubOptions,
) -> Result<PipelinePaths, HubError> {
    let PipelineSpec { base, variant, dtype: _, unet, vae, lora } = spec;
    // The revision is the base model's, and means nothing in another repository.
    let of_parts = HubOptions { revision: None, ..hub.clone() };
    let fetch =
        |model: &str, part: DiffusionAsset<'_>| hub::fetch_asset(model, part, need, &of_parts);
    let whole = DiffusionAsset::Pipeline { variant: variant.as_deref() };
    let network = |name: &Option<String>| {
        name.as_deref()
            .map(|name| fetch(name, DiffusionAsset::Network { variant: None }))
            .transpose()
    };
    // The LoRA is the smallest part, so a wrong name is found before the rest is downloaded.
    let lora = lora.as_ref().filter(|_| need == FetchScope::Model).map(|lora| {
        let file = fetch(&lora.model, DiffusionAsset::Lora { file: lora.file.as_deref() });
        file.map(|file| (file, lora.strength))
    });
    Ok(PipelinePaths {
        lora: lora.transpose()?,
        base: hub::fetch_asset(base, whole, need, hub)?,
        variant: variant.clone(),
        unet: network(unet)?,
        vae: network(vae)?,
    })
}

pub struct ImageModel {
    pub config: PipelineConfig,
    pub files: FileSet,
    /// Planned for the image size that the pipeline was opened with.
    pub model: Arc<Model<Pipeline>>,
    /// The latest plan for a larger image, which may need a split that others should not pay for.
    larger: Mutex<Option<Arc<Model<Pipeline>>>>,
    machine: Machine,
    options: PlanOptions,
    /// Read on first use, by when the ranks are already starting.
    prompt_encoder: OnceLock<Result<PromptEncoder, Arc<PromptError>>>,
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
        config: &PipelineConfig,
        size: ImageSize,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        config.plan(size, machine, options)?;
        let mut config = config.fetch_weights(hub)?;
        let weights = locate(&mut config.pipeline, &config.sources)?;
        let (pipeline, dtype) = (config.pipeline.clone(), config.spec.dtype);
        Ok(Self {
            files: config.settings.clone().with_weights(&weights),
            model: Model::of_pipeline(pipeline, weights, dtype, size.pixels(), machine, options)?,
            config,
            larger: Mutex::default(),
            machine: machine.clone(),
            options: options.clone(),
            prompt_encoder: OnceLock::new(),
        })
    }

    /// Like [`Self::open`], and also checks the request's scheduler before any weights are
    /// downloaded.
    pub fn for_request(
        request: &ImageRequest,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, ImageRequestError> {
        let config = PipelineConfig::fetch(&request.spec, hub)?;
        config.schedule(request)?;
        Ok(Self::open(&config, request.size, machine, options, hub)?)
    }

    /// Whether `spec` still resolves to the files that were opened. A download may have moved a
    /// name to another revision.
    pub fn matches(&self, spec: &PipelineSpec, hub: &HubOptions) -> bool {
        self.config.spec == *spec
            && sources(spec, FetchScope::Model, hub).is_ok_and(|now| now == self.config.sources)
            && self.files.check().is_ok()
    }

    pub fn prompt_encoder(&self) -> Result<&PromptEncoder, ImageRequestError> {
        let PipelineConfig { sources, pipeline, .. } = &self.config;
        let load = || PromptEncoder::load(&sources.base, pipeline.is_xl()).map_err(Arc::new);
        self.prompt_encoder
            .get_or_init(load)
            .as_ref()
            .map_err(|error| ImageRequestError::Tokenizer(error.clone()))
    }

    pub fn prepare(&self, request: &ImageRequest) -> Result<PreparedImageTask, ImageRequestError> {
        let (pipeline, model) = (&self.config.pipeline, self.model_for(request.size)?);
        let Schedule { initial_sigma, steps } = self.config.schedule(request)?;
        // As in diffusers: a UNet with a guidance embedding applies the guidance itself.
        let is_guided = request.guidance > 1.0 && !pipeline.takes_guidance_embedding();
        let (prompt, negative) = self.prompt_encoder()?.encode_prompt(
            &request.prompt,
            &request.negative_prompt,
            is_guided,
        )?;
        let job = ImageJob {
            width: request.size.width(),
            height: request.size.height(),
            images: request.images,
            seed: request.seed,
            prompt,
            negative,
            guidance: request.guidance,
            initial_sigma,
            steps,
            checks_safety: request.checks_safety && pipeline.has_checker(),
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
    pub fn submit(self, engine: &Engine) -> Result<RunningImageTask, EngineError> {
        RunningImageTask::start(engine, &self.model, self.job)
    }
}
