//! A task's scheduler, and the arguments that the stock schema knows for each.

use serde_json::{Map, Value};

use self::Kind::{Flag, Integer, Number, Text};
use crate::crynux::task::TaskError;
use crate::crynux::task::fields::Field;
use crate::imagegen::{SamplerKind, SchedulerSpec};

#[derive(Clone, Copy)]
enum Kind {
    Flag,
    Integer,
    Number,
    Text,
}

type Arguments = &'static [(&'static str, Kind)];

/// These lists are in the schema's order.
const COMMON: Arguments = &[
    ("num_train_timesteps", Integer),
    ("beta_start", Number),
    ("beta_end", Number),
    ("beta_schedule", Text),
    ("prediction_type", Text),
    ("timestep_spacing", Text),
    ("steps_offset", Integer),
    ("rescale_betas_zero_snr", Flag),
];
const DPM_SOLVER: Arguments = &[
    ("solver_order", Integer),
    ("thresholding", Flag),
    ("dynamic_thresholding_ratio", Number),
    ("sample_max_value", Number),
    ("algorithm_type", Text),
    ("solver_type", Text),
    ("lower_order_final", Flag),
    ("euler_at_final", Flag),
    ("use_karras_sigmas", Flag),
    ("use_lu_lambdas", Flag),
    ("final_sigmas_type", Text),
    ("lambda_min_clipped", Number),
    ("variance_type", Text),
];
const LCM: Arguments = &[
    ("original_inference_steps", Integer),
    ("clip_samples", Integer),
    ("clip_samples_range", Number),
    ("set_alpha_to_one", Flag),
    ("thresholding", Flag),
    ("dynamic_thresholding_ratio", Number),
    ("sample_max_value", Number),
    ("timestep_scaling", Number),
];
const METHODS: [(SamplerKind, Arguments); 3] = [
    (SamplerKind::DpmSolverMultistep, DPM_SOLVER),
    (SamplerKind::EulerAncestral, &[]),
    (SamplerKind::Lcm, LCM),
];

pub(super) fn read(field: Field, unread: &mut Vec<String>) -> Result<SchedulerSpec, TaskError> {
    let mut fields = field.fields()?;
    let names = METHODS.map(|(method, _)| SchedulerSpec::from(method).class_name());
    let name = fields.required("method")?.one_of(&names)?;
    let (method, own) = METHODS[names.iter().position(|&it| it == name).expect("it is listed")];
    let mut args = Map::new();
    if let Some(mut given) = fields.nullable("args", Field::fields)? {
        for &(key, kind) in COMMON.iter().chain(own) {
            args.extend(given.nullable(key, |it| kind.read(it))?.map(|it| (key.into(), it)));
        }
        unread.extend(given.unread());
    }
    unread.extend(fields.unread());
    Ok(SchedulerSpec { method, args })
}

impl Kind {
    /// A number that JSON cannot hold saturates. NaN becomes a string, which no scheduler takes for
    /// a number.
    fn read(self, field: Field) -> Result<Value, TaskError> {
        Ok(match self {
            Flag => field.boolean()?.into(),
            Integer => (field.integer()?.clamp(i64::MIN.into(), i64::MAX.into()) as i64).into(),
            Number => match field.float()? {
                number if number.is_nan() => "NaN".into(),
                number => number.clamp(f64::MIN, f64::MAX).into(),
            },
            Text => field.string()?.into(),
        })
    }
}
