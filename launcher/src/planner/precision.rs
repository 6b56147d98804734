//! What `--quantize`, `--kv-cache`, `--draft` and a quantised checkpoint mean for the numerics and
//! the dtype.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{CacheDType, Numerics};

use super::options::PlanOptions;
use super::plan::PlanError;
use crate::devices::Machine;

#[derive(Debug, thiserror::Error)]
pub enum PrecisionError {
    #[error("{0} needs invariant numerics; drop --numerics reference")]
    NeedsInvariant(&'static str),
    #[error("{0} cannot be used for Crynux tasks, whose results must be the stock worker's")]
    NotForTasks(&'static str),
    #[error("--draft cannot be used for Crynux tasks")]
    DraftForTasks,
    #[error("--draft has no use with --speculate off; drop one of them")]
    DraftWithoutSpeculation,
    #[error("{0} is only for language models")]
    NotForImages(&'static str),
    #[error("this checkpoint is already quantised; drop --quantize, or use its 16-bit original")]
    AlreadyQuantized,
    #[error("quantised weights cannot run in float32 on GPUs; use --dtype bfloat16 or float16")]
    Float32OnCards,
    #[error(
        "a task with a quantization_config needs reference numerics; drop --numerics invariant"
    )]
    BitsandbytesNeedsReference,
    #[error(
        "invariant numerics, which quantised models need too, take an RTX 30-series card or newer \
         (sm_80), and a {card} is sm_{architecture}; use --numerics reference with a 16-bit model"
    )]
    CardTooOld { card: String, architecture: u32 },
}

/// The model and its dtype as they are planned and loaded. `stored` describes the checkpoint, whose
/// own dtype is `auto_dtype`.
pub fn apply_precision(
    mut stored: Description,
    dtype: Option<DType>,
    auto_dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(Description, DType), PlanError> {
    if let Some(quantize) = options.quantize {
        if !stored.formats.is_empty() {
            return Err(PrecisionError::AlreadyQuantized.into());
        }
        stored.quantize(quantize);
    }
    let auto_dtype = match check_dtype(&stored, auto_dtype, machine) {
        Ok(()) => auto_dtype,
        Err(_) => DType::BFloat16,
    };
    Ok((stored, dtype.unwrap_or(auto_dtype)))
}

/// A draft model or a prediction head as it is planned and loaded. `stored` describes its
/// checkpoint.
pub fn as_drafter(stored: Description, options: &PlanOptions) -> Description {
    let mut drafter = Description { vision: None, ..stored };
    if let Some(quantize) = options.quantize.filter(|_| drafter.formats.is_empty()) {
        drafter.quantize(quantize);
    }
    drafter
}

/// A card multiplies packed matrices on its tensor cores.
pub(super) fn check_dtype(
    model: &Description,
    dtype: DType,
    machine: &Machine,
) -> Result<(), PrecisionError> {
    match dtype == DType::Float32 && machine.is_cuda() && !model.formats.is_empty() {
        true => Err(PrecisionError::Float32OnCards),
        false => Ok(()),
    }
}

pub(super) fn check_architecture(
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(), PrecisionError> {
    match machine.architecture_before_ampere().filter(|_| options.numerics().is_split_invariant()) {
        Some(architecture) => {
            Err(PrecisionError::CardTooOld { card: machine.slots[0].name.clone(), architecture })
        }
        None => Ok(()),
    }
}

impl PlanOptions {
    /// These options with `invariant` as their default, on a machine that can run it.
    pub fn preferring_invariant(&self, machine: &Machine) -> Self {
        let default = machine.architecture_before_ampere().is_none().then_some(Numerics::Invariant);
        Self { numerics: self.numerics.or(default), ..self.clone() }
    }

    /// These options with the numerics that the model needs, if it needs any.
    pub fn for_model(&self, model: &Description) -> Result<Self, PrecisionError> {
        let checkpoint = (!model.formats.is_empty()).then_some("a quantised checkpoint");
        let is_fixed = matches!(self.speculate, Some(Speculation::Fixed(_))) && !self.is_for_tasks;
        let fixed = is_fixed.then_some("--speculate N");
        match (self.invariant_option().or(checkpoint).or(fixed), self.numerics) {
            _ if self.draft.is_some() && self.speculate == Some(Speculation::Off) => {
                Err(PrecisionError::DraftWithoutSpeculation)
            }
            (None, Some(Numerics::Invariant)) if model.bitsandbytes.is_some() => {
                Err(PrecisionError::BitsandbytesNeedsReference)
            }
            (None, _) => Ok(self.clone()),
            (Some(cause), _) if self.is_for_tasks || model.bitsandbytes.is_some() => {
                Err(PrecisionError::NotForTasks(cause))
            }
            (Some(cause), Some(Numerics::Reference)) => Err(PrecisionError::NeedsInvariant(cause)),
            _ => Ok(Self { numerics: Some(Numerics::Invariant), ..self.clone() }),
        }
    }

    /// These options for Crynux tasks. Nothing quantised then has a plan, unless the numerics that
    /// were asked for already give up the stock worker's results.
    pub fn for_tasks(&self) -> Result<Self, PrecisionError> {
        match self.invariant_option() {
            _ if self.draft.is_some() => Err(PrecisionError::DraftForTasks),
            _ if !self.numerics().matches_transformers() => Ok(self.clone()),
            Some(option) => Err(PrecisionError::NotForTasks(option)),
            None => Ok(Self { is_for_tasks: true, ..self.clone() }),
        }
    }

    pub fn check_for_images(&self) -> Result<(), PrecisionError> {
        self.invariant_option().map_or(Ok(()), |option| Err(PrecisionError::NotForImages(option)))
    }

    /// An option that only `invariant` has, if one is given.
    fn invariant_option(&self) -> Option<&'static str> {
        let cache = (self.kv_cache == CacheDType::Fp8).then_some("--kv-cache fp8");
        let draft = self.draft.as_ref().map(|_| "--draft");
        let experts = self.host_experts.filter(|&share| share > 0.0).map(|_| "--host-experts");
        self.quantize.map(|_| "--quantize").or(cache).or(draft).or(experts)
    }
}
