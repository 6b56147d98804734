//! The arguments of an image task.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crynux_protocol::description::DType;

use super::scheduler;
use crate::crynux::release::{Release, Schema};
use crate::crynux::task::fields::{Field, Fields};
use crate::crynux::task::{TaskError, coerce, syntax};
use crate::imagegen::{ImageRequest, ImageSize, Lora, PipelineSpec, SamplerKind};
use crate::text::prompt::Json;

/// The stock schema's bounds. They decide a verdict, so they stay apart from `imagegen`'s own.
pub const MAX_IMAGES: usize = 10;
const MAX_STEPS: usize = 100;
const MAX_SEED: usize = (1 << 31) - 1;
const MAX_GUIDANCE: f64 = 20.0;

const VERSIONS: [&str; 5] = ["1.0.0", "2.0.0", "2.1.0", "2.5.0", "3.0.0"];

/// The paths of the keys that only the later schema has, which needs no `version`.
const LATER_KEYS: [&str; 7] = [
    "base_model.revision",
    "components",
    "images",
    "quantization_config",
    "strength",
    "task_config.guidance_scale",
    "task_config.num_images_per_prompt",
];

const DEFAULT_SIDE: i128 = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct ImageTask {
    pub request: ImageRequest,
    /// The fields that it sets although they have no effect on the stock worker, and so none here.
    pub ignored_fields: Vec<String>,
    /// The keys that the schema does not have, at any depth, and the unused copies of repeated ones.
    pub unknown_keys: Vec<String>,
}

/// Chooses the dtype as the stock worker does: the `fp16` variant outranks it, and `auto` is
/// float32.
pub fn stock_pipeline_spec(
    base: &str,
    variant: Option<String>,
    dtype: Option<DType>,
) -> PipelineSpec {
    let dtype = match variant.as_deref() {
        Some("fp16") => DType::Float16,
        _ => dtype.unwrap_or(DType::Float32),
    };
    PipelineSpec { base: base.into(), variant, dtype, unet: None, vae: None, lora: None }
}

/// Where a node looks for a task's image.
pub fn image_path(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("{index}.png"))
}

/// `task_config`. A size out of range passes the schema and fails later.
struct Config {
    width: i128,
    height: i128,
    steps: usize,
    seed: usize,
    images: usize,
    checks_safety: bool,
    guidance: f64,
}

impl ImageTask {
    /// Whether this is an image task and not an LLM task, going by its keys, valid or not.
    pub fn detect(json: &str) -> bool {
        let Ok(Json::Object(entries)) = syntax::parse(json) else { return false };
        let has = |key: &str| entries.iter().any(|entry| entry.0 == key);
        !has("messages") && (has("base_model") || has("task_config"))
    }

    /// Refuses a task that is meant for a release with another image schema than [`Self::parse`]'s.
    pub fn check_release(json: &str) -> Result<(), TaskError> {
        let task = syntax::parse_task(json)?;
        let version = task.get("version");
        let release = Release::of_task(version.and_then(Json::as_str))
            .ok_or_else(TaskError::newer_release)?;
        let newest = VERSIONS[VERSIONS.len() - 1];
        if !release.runs_unets {
            return Err(TaskError::execution(format_args!(
                "an image task for stock worker {} is not supported; versions up to {newest} are",
                release.version
            )));
        }
        let is_given = |path: &&str| path.split('.').try_fold(&task, Json::get).is_some();
        match LATER_KEYS.into_iter().find(is_given).filter(|_| version.is_none()) {
            Some(key) => Err(TaskError::execution(format_args!(
                "{key} makes this an image task of a version after {newest}, which is not \
                 supported; with \"version\": \"{newest}\" it runs and that key is ignored"
            ))),
            None => Ok(()),
        }
    }

    /// Checks the whole schema first, since only that may say `Task args invalid`.
    pub fn parse(json: &str) -> Result<Self, TaskError> {
        let mut fields = Fields::of_task(syntax::parse_task(json)?, Schema::Lenient)?;
        fields.optional("version", |version| version.one_of(&VERSIONS))?;
        let mut unknown_keys = Vec::new();
        let (base, variant) = base_model(fields.required("base_model")?, &mut unknown_keys)?;
        let dtype = |name: Field| name.one_of(&["float16", "bfloat16", "float32", "auto"]);
        let dtype = fields.optional("dtype", dtype)?.and_then(|name| name.parse().ok());
        let unet = optional_name(&mut fields, "unet")?;
        let prompt = fields.required("prompt")?.non_empty_string()?;
        let negative_prompt = optional_name(&mut fields, "negative_prompt")?.unwrap_or_default();
        let config = Config::read(fields.required("task_config")?, &mut unknown_keys)?;
        let (lora, weight) = fields.nullable("lora", |it| lora(it, &mut unknown_keys))?.unzip();
        let controlnet = fields.nullable("controlnet", unsupported_model)?;
        let scheduler = fields
            .optional("scheduler", |it| scheduler::read(it, &mut unknown_keys))?
            .unwrap_or(SamplerKind::DpmSolverMultistep.into());
        let vae = optional_name(&mut fields, "vae")?;
        let refiner = fields.nullable("refiner", unsupported_model)?;
        let inversion = optional_name(&mut fields, "textual_inversion")?;

        let unsupported_models =
            [("controlnet", controlnet), ("refiner", refiner), ("textual_inversion", inversion)];
        if let Some((feature, _)) = unsupported_models.iter().find(|(_, model)| model.is_some()) {
            return Err(TaskError::unsupported(feature));
        }
        let size = ImageSize::new(config.width, config.height).map_err(|rule| {
            TaskError::execution(format_args!("the image (image_width by image_height) {rule}"))
        })?;
        let misspelt = ["clip_samples", "clip_samples_range"].into_iter();
        let mut ignored_fields: Vec<_> =
            misspelt.filter(|&it| scheduler.args.contains_key(it)).map(String::from).collect();
        ignored_fields.extend(weight.filter(|&weight| weight != 1.0).map(|_| "lora.weight".into()));
        unknown_keys.extend(fields.unread());
        let request = ImageRequest {
            spec: PipelineSpec { unet, vae, lora, ..stock_pipeline_spec(&base, variant, dtype) },
            prompt,
            negative_prompt,
            size,
            steps: config.steps,
            seed: config.seed as u64,
            images: config.images,
            checks_safety: config.checks_safety,
            guidance: config.guidance,
            scheduler,
        };
        Ok(Self { request, ignored_fields, unknown_keys })
    }
}

impl Config {
    fn read(field: Field, unread: &mut Vec<String>) -> Result<Self, TaskError> {
        let mut fields = field.fields()?;
        let guidance = |field: Field| {
            let number = coerce::float(&field.value).filter(|it| (0.0..=MAX_GUIDANCE).contains(it));
            number.ok_or_else(|| field.expected(&format!("a number from 0 to {MAX_GUIDANCE}")))
        };
        let config = Self {
            width: fields.optional("image_width", Field::integer)?.unwrap_or(DEFAULT_SIDE),
            height: fields.optional("image_height", Field::integer)?.unwrap_or(DEFAULT_SIDE),
            steps: fields.optional("steps", within(1..=MAX_STEPS))?.unwrap_or(1),
            seed: fields.optional("seed", within(0..=MAX_SEED))?.unwrap_or(0),
            images: fields.optional("num_images", within(1..=MAX_IMAGES))?.unwrap_or(6),
            checks_safety: fields.optional("safety_checker", Field::boolean)?.unwrap_or(true),
            guidance: fields.optional("cfg", guidance)?.unwrap_or(5.0),
        };
        unread.extend(fields.unread());
        Ok(config)
    }
}

fn within(range: RangeInclusive<usize>) -> impl FnOnce(Field) -> Result<usize, TaskError> {
    move |field| {
        let number = coerce::integer(&field.value).and_then(|it| usize::try_from(it).ok());
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            field.expected(&format!("an integer from {} to {}", range.start(), range.end()))
        })
    }
}

/// Reads a string that counts as absent when it is empty.
fn optional_name(fields: &mut Fields, key: &str) -> Result<Option<String>, TaskError> {
    Ok(fields.optional(key, Field::string)?.filter(|name| !name.is_empty()))
}

fn base_model(
    field: Field,
    unread: &mut Vec<String>,
) -> Result<(String, Option<String>), TaskError> {
    match field.value {
        Json::String(_) => Ok((field.non_empty_string()?, None)),
        Json::Object(_) => {
            let mut fields = field.fields()?;
            let name = fields.required("name")?.non_empty_string()?;
            let variant = fields.nullable("variant", Field::string)?;
            unread.extend(fields.unread());
            Ok((name, variant))
        }
        _ => Err(field.expected("a name, or an object with a name and a variant")),
    }
}

/// The LoRA at full strength, as on the stock worker, and the weight that the task asks for.
fn lora(field: Field, unread: &mut Vec<String>) -> Result<(Lora, f64), TaskError> {
    let mut fields = field.fields()?;
    let model = fields.required("model")?.non_empty_string()?;
    let file = optional_name(&mut fields, "weight_file_name")?;
    let weight = fields.optional("weight", percent)?.unwrap_or(1.0);
    unread.extend(fields.unread());
    Ok((Lora { model, file, strength: 1.0 }, weight))
}

/// A value up to 1 is already a fraction.
fn percent(field: Field) -> Result<f64, TaskError> {
    match coerce::float(&field.value) {
        Some(fraction) if fraction > 0.0 && fraction <= 1.0 => Ok(fraction),
        Some(percent) if percent > 1.0 && percent <= 100.0 => Ok(percent / 100.0),
        _ => Err(field.expected("a number above 0, up to 100")),
    }
}

/// The model of a ControlNet or a refiner. Its other fields go unchecked, since it is refused.
fn unsupported_model(field: Field) -> Result<String, TaskError> {
    field.fields()?.required("model")?.non_empty_string()
}
