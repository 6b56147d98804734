//! The error for a model that does not fit, with suggestions. Each is tested before it is offered.

use std::fmt;

use crynux_protocol::description::{DType, Description, Quantize};
use crynux_protocol::message::Device;
use crynux_protocol::plan::{CacheDType, Mode, Numerics, RankPlan};

use super::cache::Concurrency;
use super::context::min_context;
use super::options::{ModeChoice, PlanOptions, TpFallback};
use super::parallelism::{self, Parallelism};
use super::placement::Placer;
use super::precision::check_dtype;
use crate::devices::{Machine, Slot};
use crate::util::units::{Bytes, count};

const MAX_CARDS_SUGGESTED: usize = 32;

#[derive(Debug)]
pub struct InsufficientMemory {
    pub mode: Mode,
    pub numerics: Numerics,
    pub dtype: DType,
    pub is_quantized: bool,
    pub context: usize,
    pub weight_bytes: u64,
    /// Those of a drafter, without which the model fits.
    pub drafter_weight_bytes: Option<u64>,
    /// Summed over the ranks that lack memory.
    pub missing_bytes: u64,
    /// Each suggestion is enough by itself.
    pub suggestions: Vec<Suggestion>,
    /// The ranks and their memory, in words.
    devices: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suggestion {
    Context(usize),
    DType(DType),
    Precision(LowerPrecision),
    DeviceMap,
    /// With `--tp-fallback reduce-gpus`, so that it holds for any rank count.
    TensorParallel,
    Cards {
        number: usize,
        free_bytes: u64,
    },
    /// For experts, in place of the present `limit`.
    HostMemory {
        gib: u64,
        limit: Bytes,
        context: usize,
    },
}

/// Options to add, or to put in place of those that were given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LowerPrecision {
    pub quantize: Option<Quantize>,
    pub kv_cache: Option<CacheDType>,
    /// Where quantised weights cannot run in the model's own.
    pub dtype: Option<DType>,
}

impl InsufficientMemory {
    pub(super) fn new(
        model: &Description,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
        parallelism: Parallelism,
    ) -> Self {
        let (context, numerics) = (min_context(model, options), options.numerics());
        let placer = Placer::new(model, dtype, options, machine, parallelism);

        let longest = placer.longest_context(context, Concurrency::least(options));
        let mut suggestions = Vec::from_iter((longest > 0).then_some(Suggestion::Context(longest)));
        if dtype == DType::Float32 && fits(model, DType::BFloat16, machine, options) {
            suggestions.push(Suggestion::DType(DType::BFloat16));
        }
        let lower = lower_precisions(model, dtype, machine, options);
        suggestions.extend(lower.into_iter().map(Suggestion::Precision));
        let (other_mode, mode) = match parallelism {
            Parallelism::TensorParallel { .. } => (Suggestion::DeviceMap, ModeChoice::DeviceMap),
            Parallelism::DeviceMap => (Suggestion::TensorParallel, ModeChoice::TensorParallel),
        };
        let tp_fallback = TpFallback::ReduceGpus;
        if fits(model, dtype, machine, &PlanOptions { mode, tp_fallback, ..options.clone() }) {
            suggestions.push(other_mode);
        }
        let free = || machine.slots.iter().map(|slot| slot.free_bytes);
        let (least, most) = (free().min().unwrap_or_default(), free().max().unwrap_or_default());
        // More CPU ranks, or more ranks on one card, would bring no more memory.
        if machine.is_cuda() && !machine.shares_a_card() {
            let options = PlanOptions { stages: Vec::new(), ..options.clone() };
            let enough = |&number: &usize| {
                fits(model, dtype, &with_card_count(machine, number, most), &options)
            };
            let number = (1..=MAX_CARDS_SUGGESTED).find(enough);
            suggestions.extend(number.map(|number| Suggestion::Cards { number, free_bytes: most }));
        }

        let (slots, drafter) = (machine.slots.len(), options.drafter.as_ref());
        let each = if slots > 1 { " each" } else { "" };
        let (least, most) = (Bytes(least).to_string(), Bytes(most).to_string());
        let free = if least == most { most } else { format!("{least} to {most}") };
        Self {
            mode: parallelism.mode(),
            numerics,
            dtype,
            is_quantized: !model.formats.is_empty(),
            context,
            weight_bytes: weight_bytes(model, dtype, numerics),
            drafter_weight_bytes: drafter.map(|drafter| weight_bytes(drafter, dtype, numerics)),
            missing_bytes: placer.missing_bytes(context),
            suggestions,
            devices: format!("{} with {free} free{each}", parallelism::devices(machine, slots)),
        }
    }
}

fn fits(model: &Description, dtype: DType, machine: &Machine, options: &PlanOptions) -> bool {
    parallelism::choose(model, machine, options).is_ok_and(|(parallelism, _)| {
        Placer::new(model, dtype, options, machine, parallelism)
            .fits(min_context(model, options), Concurrency::least(options))
    })
}

/// Those that fit, the most precise first. Two options come together only if neither is enough.
fn lower_precisions(
    model: &Description,
    dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
) -> Vec<LowerPrecision> {
    let attempt = |quantize: Option<Quantize>, kv_cache: Option<CacheDType>| {
        let mut model = model.clone();
        quantize.into_iter().for_each(|quantize| model.quantize(quantize));
        let lower = PlanOptions {
            quantize: quantize.or(options.quantize),
            kv_cache: kv_cache.unwrap_or(options.kv_cache),
            ..options.clone()
        };
        let other_dtype = check_dtype(&model, dtype, machine).is_err().then_some(DType::BFloat16);
        fits(&model, other_dtype.unwrap_or(dtype), machine, &lower.for_model(&model).ok()?)
            .then_some(LowerPrecision { quantize, kv_cache, dtype: other_dtype })
    };
    let smaller_weights: &[_] = match options.quantize {
        None if model.formats.is_empty() => &[Quantize::Int8, Quantize::Int4],
        Some(Quantize::Int8) => &[Quantize::Int4],
        _ => &[],
    };
    let fp8 = Some(CacheDType::Fp8);
    let by_cache = attempt(None, fp8);
    let by_weights = smaller_weights.iter().filter_map(|&quantize| {
        let with_cache = || attempt(Some(quantize), fp8).filter(|_| by_cache.is_none());
        attempt(Some(quantize), None).or_else(with_cache)
    });
    by_cache.into_iter().chain(by_weights).collect()
}

fn weight_bytes(model: &Description, dtype: DType, numerics: Numerics) -> u64 {
    let shards = RankPlan::whole(model).shards(model, numerics);
    shards.iter().map(|shard| shard.bytes(model, dtype)).sum()
}

/// The same machine with another number of cards.
fn with_card_count(machine: &Machine, cards: usize, free_bytes: u64) -> Machine {
    let card = |index: usize| {
        let device = Device::Cuda { uuid: index.to_string() };
        Slot { device, free_bytes, ..machine.slots[0].clone() }
    };
    Machine { slots: (0..cards).map(card).collect(), ..machine.clone() }
}

impl fmt::Display for InsufficientMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, dtype, context, devices, .. } = self;
        let (weights, missing) = (Bytes(self.weight_bytes), Bytes(self.missing_bytes));
        let kind = if self.is_quantized { "quantised".into() } else { dtype.to_string() };
        match self.drafter_weight_bytes.map(Bytes) {
            None => write!(
                f,
                "the model does not fit on {devices} ({mode}): {weights} of {kind} weights and a \
                 context of {context} tokens leave it {missing} short; "
            )?,
            Some(drafter) => write!(
                f,
                "the model fits on {devices} ({mode}) only without --draft: the draft model's \
                 {drafter} of weights and a context of {context} tokens leave it {missing} short; "
            )?,
        }
        if self.suggestions.is_empty() {
            return f.write_str("free that much memory, or use a smaller model");
        }
        let suggestions: Vec<_> =
            self.suggestions.iter().map(|suggestion| suggestion.describe(self.numerics)).collect();
        write!(f, "it would fit with {}", suggestions.join(", or with "))
    }
}

impl Suggestion {
    pub(super) fn describe(self, numerics: Numerics) -> String {
        match (self, numerics.is_split_invariant()) {
            (Self::Context(tokens), _) => format!("--context {tokens}"),
            (Self::DType(dtype), _) => format!("--dtype {dtype} (which gives different results)"),
            (Self::Precision(LowerPrecision { quantize, kv_cache, dtype }), _) => {
                let quantize = quantize.map(|quantize| match quantize {
                    Quantize::Int8 => "--quantize int8".into(),
                    Quantize::Int4 => "--quantize int4".into(),
                });
                let kv_cache = kv_cache.map(|_| "--kv-cache fp8".into());
                let options = [dtype.map(|dtype| format!("--dtype {dtype}")), quantize, kv_cache];
                Vec::from_iter(options.into_iter().flatten()).join(" ")
            }
            (Self::DeviceMap, true) => "--mode device-map".into(),
            (Self::TensorParallel, true) => "--mode tensor-parallel".into(),
            (Self::DeviceMap, _) => "--mode device-map (which gives different results)".into(),
            (Self::TensorParallel, _) => {
                "--mode tensor-parallel --tp-fallback reduce-gpus (which gives different results)"
                    .into()
            }
            (Self::HostMemory { gib, limit, context }, _) => {
                let now = if limit.0 > 0 { format!(", and not {limit}") } else { String::new() };
                format!(
                    "{gib} GiB of host memory for experts{now} (--host-memory {gib}, for {context} \
                     tokens)"
                )
            }
            (Self::Cards { number, free_bytes }, _) => {
                format!("{} of {} free", count(number, "GPU"), Bytes(free_bytes))
            }
        }
    }
}
