//! The planner's command-line options.

use std::sync::Arc;

use clap::builder::{
    BoolishValueParser, PossibleValuesParser, RangedU64ValueParser, TypedValueParser,
};
use crynux_protocol::description::{Description, Quantize};
use crynux_protocol::draft::{MAX_DRAFTS, Speculation};
use crynux_protocol::plan::{CacheDType, Numerics, Transformers};

use crate::util::units::parse_fraction;

/// A longer chunk is no faster, and would stall every other task for seconds.
const MAX_CHUNK_TOKENS: u64 = 32_768;
const MAX_CACHE_TOKENS: u64 = 1 << 32;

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
    /// on any number of ranks [default: invariant for serve, chat, run --prompt and whatever is
    /// quantised; else, and on GPUs before the RTX 30 series, reference]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_NUMERICS",
        value_parser = numerics_by_name()
    )]
    pub numerics: Option<Numerics>,

    /// Quantise a 16-bit checkpoint's matrices as they load, to about 8.1 or 4.6 bits a weight
    #[arg(long, env = "CRYNUX_LAUNCH_QUANTIZE", value_name = "Q", value_parser = quantize_by_name())]
    pub quantize: Option<Quantize>,

    /// What the KV cache holds: auto is the model's dtype, and fp8 takes half the memory of 16 bits
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_KV_CACHE",
        value_name = "D",
        default_value = "auto",
        value_parser = cache_dtype_by_name()
    )]
    pub kv_cache: CacheDType,

    /// How many drafted tokens a pass checks under invariant numerics, which changes no result:
    /// auto (as many as save time), off, or always N [default: auto; off for bench]
    #[arg(long, env = "CRYNUX_LAUNCH_SPECULATE", value_name = "auto|off|N", value_parser = speculation)]
    pub speculate: Option<Speculation>,

    /// A smaller model with the same tokens, which drafts for the model in place of its own
    /// prediction head: a hub id, a folder or a GGUF model. It changes no result
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_DRAFT",
        value_name = "M",
        value_parser = draft_model
    )]
    pub draft: Option<String>,

    /// The most host memory on each machine for experts that do not fit on the GPUs, under invariant
    /// numerics; 0 turns that off. It changes no result [default: most of what is available]
    #[arg(long, env = "CRYNUX_LAUNCH_HOST_MEMORY", value_name = "GIB", value_parser = gibibytes)]
    pub host_memory: Option<u64>,

    /// Keep at least this share of the experts in host memory, which leaves more of the GPUs to the
    /// KV cache [default: those that do not fit]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_HOST_EXPERTS",
        value_name = "FRACTION",
        value_parser = parse_fraction,
        hide_short_help = true
    )]
    pub host_experts: Option<f64>,

    /// The most tokens in the KV cache, over all tasks [default: what fits]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_CACHE_TOKENS",
        value_name = "N",
        value_parser = tokens_up_to(MAX_CACHE_TOKENS),
        hide_short_help = true
    )]
    pub cache_tokens: Option<usize>,

    /// The most tokens of a prompt in one pass, under invariant numerics [default: 2048 on GPUs,
    /// or less to fit; 512 in a device map of several; 256 on the CPU]
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_CHUNK_TOKENS",
        value_name = "N",
        value_parser = tokens_up_to(MAX_CHUNK_TOKENS),
        hide_short_help = true
    )]
    pub chunk_tokens: Option<usize>,

    /// Compute every prompt in full, and reuse nothing that earlier prompts left in the cache
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_NO_PREFIX_CACHE",
        value_parser = BoolishValueParser::new(),
        hide_short_help = true
    )]
    pub no_prefix_cache: bool,

    /// Split an image pipeline over all ranks even where each could hold a copy, to save memory
    #[arg(long, env = "CRYNUX_LAUNCH_SPLIT_PIPELINE", hide_short_help = true)]
    pub split_pipeline: bool,

    /// Chosen by a Crynux task's release.
    #[arg(skip)]
    pub transformers: Transformers,

    /// See [`Self::for_tasks`].
    #[arg(skip)]
    pub is_for_tasks: bool,

    /// Set by the planner, for a model that fits only if fewer rows run at once.
    #[arg(skip)]
    pub has_few_rows: bool,

    /// Set by the planner, to the context that speculation must leave without `--context`.
    #[arg(skip)]
    pub least_context: usize,

    /// Set by the planner, to the context without speculation. None of it is given up for more rows.
    #[arg(skip)]
    pub plain_context: usize,

    /// Set by the planner, to how many experts of all layers together are in host memory.
    #[arg(skip)]
    pub experts_in_host: usize,

    /// Set by the planner, to the drafter that a plan must have.
    #[arg(skip)]
    pub drafter: Option<Arc<Description>>,

    /// Set by the planner, to each stage's slot and number of layers, if a device map must have
    /// those.
    #[arg(skip)]
    pub stages: Vec<(usize, usize)>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModeChoice {
    /// Tensor parallel where the model and the machine allow it, unless the links make a device map
    /// faster and the results stay the same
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

fn quantize_by_name() -> impl TypedValueParser<Value = Quantize> {
    PossibleValuesParser::new(["int8", "int4"])
        .map(|name| if name == "int8" { Quantize::Int8 } else { Quantize::Int4 })
}

fn cache_dtype_by_name() -> impl TypedValueParser<Value = CacheDType> {
    PossibleValuesParser::new(["auto", "fp8"])
        .map(|name| if name == "auto" { CacheDType::Model } else { CacheDType::Fp8 })
}

fn speculation(text: &str) -> Result<Speculation, String> {
    match (text, text.parse()) {
        ("auto", _) => Ok(Speculation::Auto),
        ("off", _) | (_, Ok(0)) => Ok(Speculation::Off),
        (_, Ok(drafts @ ..=MAX_DRAFTS)) => Ok(Speculation::Fixed(drafts)),
        _ => Err(format!("it must be auto, off, or a number of drafts up to {MAX_DRAFTS}")),
    }
}

/// llama.cpp once had a `--draft` for the number of drafts.
fn draft_model(name: &str) -> Result<String, &'static str> {
    match name.bytes().all(|byte| byte.is_ascii_digit()) {
        true => Err("it must name a model; --speculate takes a number of drafts"),
        false => Ok(name.into()),
    }
}

fn gibibytes(text: &str) -> Result<u64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=1e6).contains(number));
    let bytes = number.map(|number: f64| (number * (1u64 << 30) as f64) as u64);
    bytes.ok_or("it must be a number of GiB from 0 to 1000000, such as 64")
}

fn tokens_up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

impl PlanOptions {
    pub fn numerics(&self) -> Numerics {
        self.numerics.unwrap_or_default()
    }

    pub fn speculation(&self) -> Speculation {
        match self.numerics() {
            Numerics::Invariant => self.speculate.unwrap_or(Speculation::Auto),
            Numerics::Reference => Speculation::Off,
        }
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
