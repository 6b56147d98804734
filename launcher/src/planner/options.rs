//! The planner's command-line options.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use crynux_protocol::plan::{Numerics, Transformers};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct PlanOptions {
    /// How the model is split over ranks. Under reference numerics the modes give different results
    #[arg(long, env = "CRYNUX_LAUNCH_MODE", value_enum, default_value_t)]
    pub mode: ModeChoice,

    /// What reference numerics do when the number of ranks does not divide the model's sizes
    #[arg(long, env = "CRYNUX_LAUNCH_TP_FALLBACK", value_enum, default_value_t)]
    pub tp_fallback: TpFallback,

    /// The most tokens in one sequence, prompt included [default: the model's, or what fits]
    #[arg(long, env = "CRYNUX_LAUNCH_CONTEXT", value_name = "N")]
    pub context: Option<usize>,

    /// reference is bit-identical to transformers; invariant is faster, and gives identical results
    /// on any number of ranks [default: invariant for serve, else reference]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_NUMERICS",
        value_parser = numerics_by_name()
    )]
    pub numerics: Option<Numerics>,

    /// Split an image pipeline over all ranks even where each could hold a copy, to save memory
    #[arg(long, env = "CRYNUX_LAUNCH_SPLIT_PIPELINE", hide_short_help = true)]
    pub split_pipeline: bool,

    /// Chosen by a Crynux task's release.
    #[arg(skip)]
    pub transformers: Transformers,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModeChoice {
    /// Tensor parallel where the model and the machine allow it
    #[default]
    Auto,
    /// A shard of every layer on each rank; fails where that is impossible
    #[value(alias = "tensor_parallel")]
    TensorParallel,
    /// Whole layers on each rank (pipeline parallel); results are identical to one rank's
    #[value(alias = "device_map")]
    DeviceMap,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TpFallback {
    /// Run a device map on all ranks
    #[default]
    #[value(alias = "device_map")]
    DeviceMap,
    /// Run tensor parallel on the most ranks that do divide
    #[value(alias = "reduce_gpus")]
    ReduceGpus,
}

pub fn numerics_by_name() -> impl TypedValueParser<Value = Numerics> {
    PossibleValuesParser::new(["reference", "invariant"])
        .map(|name| if name == "reference" { Numerics::Reference } else { Numerics::Invariant })
}

impl PlanOptions {
    pub fn numerics(&self) -> Numerics {
        self.numerics.unwrap_or_default()
    }

    /// `invariant` has one arithmetic, whichever release is asked for.
    pub fn transformers(&self) -> Transformers {
        match self.numerics().matches_transformers() {
            true => self.transformers,
            false => Transformers::default(),
        }
    }

    pub fn allows_tensor_parallel(&self) -> bool {
        self.mode != ModeChoice::DeviceMap
    }
}
