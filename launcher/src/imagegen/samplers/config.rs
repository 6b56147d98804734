//! The model's scheduler config, overlaid with the task's arguments.

use std::ops::RangeInclusive;
use std::path::Path;

use crynux_protocol::diffusion::Clamp;
use serde_json::Value;

use super::{SamplerKind, ScheduleError};
use crate::imagegen::files::{self, Object};
use crate::util::python_json::{MINUS_INFINITY, non_finite};

/// The keys that a task may set. The stock worker's schema drops other names, and diffusers drops
/// the schema's `clip_samples` and `clip_samples_range`, which it knows in the singular.
const COMMON_ARGS: &[&str] = &[
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "prediction_type",
    "timestep_spacing",
    "steps_offset",
    "rescale_betas_zero_snr",
    "thresholding",
    "dynamic_thresholding_ratio",
    "sample_max_value",
];
/// diffusers fails on a null for these, where taking the default would give a different image.
const NEVER_NULL: [&str; 5] =
    ["num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "prediction_type"];
const LCM_ARGS: &[&str] = &["original_inference_steps", "timestep_scaling"];
const DPM_SOLVER_ARGS: &[&str] = &[
    "solver_order",
    "algorithm_type",
    "solver_type",
    "lower_order_final",
    "euler_at_final",
    "use_karras_sigmas",
    "use_lu_lambdas",
    "final_sigmas_type",
    "lambda_min_clipped",
    "variance_type",
];

pub struct SchedulerConfig {
    pub method: SamplerKind,
    values: Object,
}

impl SchedulerConfig {
    pub fn load(folder: &Path, method: SamplerKind, args: &Object) -> Result<Self, ScheduleError> {
        let path = folder.join("scheduler/scheduler_config.json");
        let mut values = files::object(&path)?;
        // Minus infinity is the default of DPM-Solver's `lambda_min_clipped`.
        values.retain(|name, value| {
            name != "lambda_min_clipped" || non_finite(value) != Some(MINUS_INFINITY)
        });
        values.retain(|name, value| !value.is_null() || NEVER_NULL.contains(&name.as_str()));

        // diffusers' `StableDiffusionPipeline` overrides these keys, taking the config for an
        // outdated one.
        let index = files::object_or_empty(&folder.join("model_index.json"))?;
        if index.get("_class_name").is_some_and(|name| name == "StableDiffusionPipeline") {
            values.entry("steps_offset").and_modify(|offset| *offset = 1.into());
            values.remove("clip_sample");
        }

        let own = match method {
            SamplerKind::DpmSolverMultistep => DPM_SOLVER_ARGS,
            SamplerKind::EulerAncestral => &[],
            SamplerKind::Lcm => LCM_ARGS,
        };
        for &name in COMMON_ARGS.iter().chain(own) {
            if let Some(value) = args.get(name).filter(|value| !value.is_null()) {
                values.insert(name.to_owned(), value.clone());
            }
        }
        Ok(Self { method, values })
    }

    /// `None` if the key is not set, and an error if `read` rejects its value.
    pub fn get<T>(
        &self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, ScheduleError> {
        let Some(value) = self.values.get(name) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| {
            let found = format!("{:.60}", value.to_string());
            ScheduleError::Invalid { name, expected: expected.to_owned(), found }
        })
    }

    pub fn is(&self, name: &str, text: &str) -> bool {
        self.values.get(name).is_some_and(|value| value == text)
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool, ScheduleError> {
        Ok(self.get(name, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn number(&self, name: &'static str, default: f64) -> Result<f64, ScheduleError> {
        Ok(self.get(name, "a number", Value::as_f64)?.unwrap_or(default))
    }

    pub fn positive(&self, name: &'static str, default: f64) -> Result<f64, ScheduleError> {
        let read = |value: &Value| value.as_f64().filter(|&number| number > 0.0);
        Ok(self.get(name, "a number above 0", read)?.unwrap_or(default))
    }

    pub fn count(
        &self,
        name: &'static str,
        range: RangeInclusive<usize>,
        default: usize,
    ) -> Result<usize, ScheduleError> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        let read =
            |value: &Value| Some(value.as_u64()? as usize).filter(|count| range.contains(count));
        Ok(self.get(name, &expected, read)?.unwrap_or(default))
    }

    /// The first choice is the default.
    pub fn choice<T: Copy>(
        &self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<T, ScheduleError> {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        let read = |value: &Value| names.iter().position(|name| value == name);
        let index = self.get(name, &format!("one of {}", names.join(", ")), read)?;
        Ok(choices[index.unwrap_or(0)].1)
    }

    pub fn threshold(&self) -> Result<Option<Clamp>, ScheduleError> {
        if !self.flag("thresholding", false)? {
            return Ok(None);
        }
        let read = |value: &Value| value.as_f64().filter(|ratio| (0.0..=1.0).contains(ratio));
        let quantile =
            self.get("dynamic_thresholding_ratio", "from 0 to 1", read)?.unwrap_or(0.995);
        Ok(Some(Clamp::Threshold { quantile, most: self.positive("sample_max_value", 1.0)? }))
    }
}
