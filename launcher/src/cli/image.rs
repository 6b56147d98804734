//! `image`: generates PNG files from a prompt.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};

use super::exit::Failure;
use super::options::{DTypeChoice, SharedOptions, print};
use super::{progress, run, stdin};
use crate::devices::{Machine, Replicas};
use crate::imagegen::{
    GeneratedImages, ImageModel, ImageRequest, ImageSize, Lora, MAX_GUIDANCE, MAX_IMAGES, MAX_SEED,
    MAX_STEPS, PipelineConfig, PipelineSpec, SchedulerSpec,
};
use crate::ranks::cluster::ClusterOptions;
use crate::util::atomic_file::write_new;

#[derive(clap::Args)]
pub struct Args {
    /// A Stable Diffusion 1.x or XL pipeline: a hub id or a diffusers folder
    #[arg(long, value_name = "M")]
    model: String,

    /// The prompt (- is stdin). `word+`, `word-` and `(some words)1.3` weight its parts
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,

    /// What the image should not show (- is stdin)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,

    /// The PNG to write. Several images are numbered, as in cat-0.png [default: the first free
    /// name of image.png, image-1.png…]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// How many images to generate
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, MAX_IMAGES))]
    images: usize,

    /// The image size, such as 768x512 [default: what the model was trained on]
    #[arg(long, value_name = "WxH")]
    size: Option<ImageSize>,

    /// How many denoising steps [default: 25, or 4 for a turbo or LCM model]
    #[arg(long, value_name = "N", value_parser = between(1, MAX_STEPS))]
    steps: Option<usize>,

    /// How closely to follow the prompt, up to 20 [default: 7.5, 5 for XL, none for a turbo model]
    #[arg(long, value_name = "X", value_parser = guidance)]
    guidance: Option<f64>,

    /// The sampler [default: the model's own if it is one of these, or else dpm-solver]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(SchedulerSpec::short_names()))]
    scheduler: Option<String>,

    /// The same seed gives the same images
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = between(0, MAX_SEED))]
    seed: usize,

    /// Keep an image that the model's safety checker would turn black
    #[arg(long)]
    no_safety_checker: bool,

    #[command(flatten, next_help_heading = "Weights")]
    weights: Weights,

    #[command(flatten)]
    shared: SharedOptions,

    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,
}

#[derive(clap::Args)]
struct Weights {
    /// float32, float16, bfloat16, or auto for float16 on GPUs and float32 on the CPU
    #[arg(long, value_name = "D", default_value = "auto")]
    dtype: DTypeChoice,

    /// Which variant of the weights to load, if the model has it [default: fp16 for float16]
    #[arg(long, value_name = "V")]
    variant: Option<String>,

    /// Another UNet: a hub id, a folder or a safetensors file
    #[arg(long, value_name = "M")]
    unet: Option<String>,

    /// Another VAE: a hub id, a folder or a safetensors file
    #[arg(long, value_name = "M")]
    vae: Option<String>,

    /// A LoRA: a hub id, a folder or a safetensors file
    #[arg(long, value_name = "M")]
    lora: Option<String>,

    /// Which of the LoRA's files, if it has several
    #[arg(long, value_name = "NAME", requires = "lora")]
    lora_file: Option<String>,

    /// The LoRA's strength [default: 1]
    #[arg(long, value_name = "X", requires = "lora", allow_negative_numbers = true)]
    lora_strength: Option<f64>,
}

fn between(min: usize, max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min as u64..=max as u64)
}

fn guidance(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (0.0..=MAX_GUIDANCE).contains(number));
    number.ok_or(format!("it must be a number from 0 to {MAX_GUIDANCE}"))
}

/// Prints the files' paths.
pub fn main(args: &Args) -> Result<()> {
    let shared = &args.shared;
    shared.plan.check_for_images()?;
    let Some(coordinator) = shared.lead_or_follow(&args.cluster, vec![args.model.clone()])? else {
        return Ok(());
    };
    args.check_output()?;
    let negative_prompt = args.negative_prompt.as_deref().unwrap_or_default();
    let texts =
        [("--prompt", args.prompt.as_ref()), ("--negative-prompt", negative_prompt.as_ref())];
    stdin::check_one_reader(texts)?;
    let prompt = stdin::prompt(&args.prompt)?;
    let negative_prompt = stdin::text_of("--negative-prompt", negative_prompt)?;

    let devices = coordinator.discover_devices(Replicas::ONE)?;
    let machine = &devices.machine;
    let config = PipelineConfig::fetch(&args.weights.spec(&args.model, machine)?, &shared.hub)?;
    let request = args.request(&config, prompt, negative_prompt);
    let image_model = ImageModel::open(&config, request.size, machine, &shared.plan, &shared.hub)?;
    if args.weights.variant.is_some() {
        image_model.config.warn_if_variant_is_missing();
    }
    let engine = shared.start_engine(&devices);
    engine.preload(&image_model.model);
    let prepared = image_model.prepare(&request)?;
    if args.negative_prompt.is_some() && prepared.job.negative.is_none() {
        tracing::warn!("--negative-prompt has no effect with this model and guidance");
    }
    let running = prepared.submit(&engine).map_err(Failure::from)?;
    run::log_plan(&image_model.model, machine);

    let generated = progress::wait(running).map_err(Failure::from)?;
    let paths = args.write(&generated)?;
    paths.iter().try_for_each(|path| print(&format!("{}\n", path.display())))
}

impl Args {
    fn request(
        &self,
        config: &PipelineConfig,
        prompt: String,
        negative_prompt: String,
    ) -> ImageRequest {
        let (spec, seed) = (config.spec.clone(), self.seed as u64);
        let defaults = config.defaults().request(spec, prompt, seed);
        let scheduler = self.scheduler.as_deref().and_then(SchedulerSpec::named);
        ImageRequest {
            negative_prompt,
            size: self.size.unwrap_or(defaults.size),
            steps: self.steps.unwrap_or(defaults.steps),
            images: self.images,
            checks_safety: !self.no_safety_checker,
            guidance: self.guidance.unwrap_or(defaults.guidance),
            scheduler: scheduler.unwrap_or(defaults.scheduler),
            ..defaults
        }
    }

    fn check_output(&self) -> Result<()> {
        let Some(output) = &self.output else { return run::check_writable(Path::new(".")) };
        let is_png = output.extension().is_some_and(|it| it.eq_ignore_ascii_case("png"));
        ensure!(is_png, "images are written as PNG, so --output must end in .png");
        let mut paths = (0..self.images).map(|index| self.path(output, index));
        paths.try_for_each(|path| run::check_destination(&path, "an image"))
    }

    fn write(&self, generated: &GeneratedImages) -> Result<Vec<PathBuf>> {
        if let Some(output) = &self.output {
            let paths = generated.write(|index| self.path(output, index));
            return paths.with_context(|| format!("cannot write {}", output.display()));
        }
        let names = (0_u64..).map(|number| match (number, self.images) {
            (0, 1) => "image.png".into(),
            _ => format!("image-{number}.png"),
        });
        write_new(Path::new(""), names, &generated.pngs()).context("cannot write in this folder")
    }

    fn path(&self, output: &Path, index: usize) -> PathBuf {
        if self.images == 1 {
            return output.into();
        }
        let mut name = output.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{index}.png"));
        output.with_file_name(name)
    }
}

impl Weights {
    fn spec(&self, model: &str, machine: &Machine) -> Result<PipelineSpec> {
        let strength = self.lora_strength.unwrap_or(1.0);
        ensure!(strength.is_finite(), "--lora-strength must be a finite number");
        let lora = |model| Lora { model, file: self.lora_file.clone(), strength };
        let plain = PipelineSpec::new(model, self.dtype.0, machine.is_cuda());
        Ok(PipelineSpec {
            variant: self.variant.clone().or(plain.variant),
            unet: self.unet.clone(),
            vae: self.vae.clone(),
            lora: self.lora.clone().map(lora),
            ..plain
        })
    }
}
