//! The planner's entry points for text models, and its errors.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::{Mode, Numerics, Plan, RankPlan, Transformers};

use super::cache::with_less_memory;
use super::context::{check_context, choose_context, wanted_context};
use super::cost::{INVARIANT_ROWS, REFERENCE_ROWS};
use super::fingerprint::fingerprint;
use super::insufficient_memory::InsufficientMemory;
use super::links::is_faster;
use super::options::{ModeChoice, PlanOptions};
use super::parallelism::{self, Parallelism};
use super::placement::{Placement, Placer, max_stages};
use super::precision::{PrecisionError, check_architecture, check_dtype};
use super::speculation::PlanInputs;
use crate::devices::{Machine, ring_order_matters};
use crate::models::MAX_POSITIONS;
use crate::util::units::{Bytes, count};

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("cannot run tensor parallel: {0}; use --mode auto or --mode device-map")]
    NoTensorParallel(String),
    #[error("--context {0} is out of range; it must be from 1 to {MAX_POSITIONS}")]
    ContextOutOfRange(usize),
    #[error("--context {requested} is past the {learned} positions that this model has learned")]
    ContextPastLearnedPositions { requested: usize, learned: usize },
    #[error(
        "the draft model has learned only {learned} positions, and the context is {context} \
         tokens; use --context {learned}, or another --draft"
    )]
    ContextPastDraftPositions { context: usize, learned: usize },
    #[error(
        "--cache-tokens {cache} is less than --context {context}; the cache must hold one whole \
         context"
    )]
    CacheBelowContext { cache: usize, context: usize },
    #[error(transparent)]
    Precision(#[from] PrecisionError),
    #[error("{0}")]
    DoesNotFit(Box<InsufficientMemory>),
    #[error("--host-experts needs {0}")]
    NoHostExperts(&'static str),
    #[error(
        "--host-experts needs {needed} of host memory, and the limit is {limit}; ask for a smaller \
         share, or raise --host-memory"
    )]
    HostExpertsOverLimit { needed: Bytes, limit: Bytes },
    #[error("{0}")]
    PipelineDoesNotFit(String),
    #[error(
        "each replica would all-reduce over {0} GPUs in the order of its own links, so their results \
         could differ; use --numerics invariant or --mode device-map"
    )]
    ReplicasMayDiffer(usize),
}

/// A plan for the first of the machine's replicas, which fits each of them. The model and its dtype
/// are those that [`apply_precision`](super::apply_precision) gives.
pub fn plan(
    model: &Description,
    dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    plan_with_drafter(model, None, dtype, machine, options)
}

/// The drafter is from [`as_drafter`](super::as_drafter). The plan may leave it out, unless
/// `--draft` asks for it.
pub fn plan_with_drafter(
    model: &Description,
    drafter: Option<&Description>,
    dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    let options = options.for_model(model)?;
    check_dtype(model, dtype, machine)?;
    check_architecture(machine, &options)?;
    let inputs = PlanInputs { model, dtype, machine: &machine.one_replica(), links: machine.links };
    let mut plan = inputs.plan_with_host_experts(drafter, &options)?;
    let follows_ring = ring_order_matters(plan.numerics, plan.mode, plan.world_size());
    if machine.replicas > 1 && machine.is_cuda() && follows_ring {
        return Err(PlanError::ReplicasMayDiffer(plan.world_size()));
    }
    plan.reason += &replicas_note(machine);
    Ok(plan)
}

/// The tensor-parallel plan, or a device map if the links make one faster. A speed is measured anew
/// at each start, so it may not cost much of the context.
fn faster_mode(
    model: &Description,
    split: Plan,
    link: LinkSpeed,
    machine: &Machine,
    options: &PlanOptions,
) -> Plan {
    let rate = link.bytes_per_s / 1e9;
    let on_links = format!("on links of {rate:.0$} GB/s", if rate < 0.1 { 3 } else { 1 });
    let choice = (Parallelism::DeviceMap, format!("tensor parallel would be slower {on_links}"));
    let any_context = PlanOptions { least_context: 0, ..options.clone() };
    let Ok(stages) = place_group(model, split.dtype, machine, &any_context, choice) else {
        return split;
    };
    let is_short = |plan: &Plan, other: &Plan| 10 * plan.context < 9 * other.context;
    let (context, is_faster) = (stages.context, is_faster(model, &stages, &split, link));
    let note = match is_faster {
        true if !is_short(&stages, &split) && context >= options.least_context => return stages,
        true => format!("faster {on_links}, but has a context of only {context} tokens"),
        false if is_short(&split, &stages) => {
            format!("slower {on_links}, but has a context of {context} tokens")
        }
        false => format!("slower {on_links}"),
    };
    Plan { reason: format!("a device map would be {note}; {}", split.reason), ..split }
}

pub(super) fn replicas_note(machine: &Machine) -> String {
    match machine.replicas {
        1 => String::new(),
        replicas => format!("; this is one of the {replicas} replicas that the ranks form"),
    }
}

/// A plan with an empty rank on every slot, for measuring links.
pub fn plan_links(machine: &Machine, numerics: Numerics) -> Plan {
    let ranks = (0..machine.slots.len()).map(|slot| RankPlan { slot, ..RankPlan::default() });
    Plan {
        mode: Mode::TensorParallel,
        numerics,
        transformers: Transformers::default(),
        dtype: DType::Float32,
        reason: "every link is measured".into(),
        ranks: ranks.collect(),
        context: 0,
        token_capacity: 0,
        row_capacity: None,
        paging: None,
        speculation: Speculation::Off,
        fingerprint: format!("{} links", machine.slots.len()),
    }
}

pub(super) fn plan_group(
    model: &Description,
    dtype: DType,
    machine: &Machine,
    links: Option<LinkSpeed>,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    check_context(model, options)?;
    let choice @ (parallelism, _) = parallelism::choose(model, machine, options)?;
    let may_change_mode = options.mode == ModeChoice::Auto
        && options.numerics().is_split_invariant()
        && parallelism != Parallelism::DeviceMap;
    match (place_group(model, dtype, machine, options, choice), links) {
        (Ok(split), Some(link)) if may_change_mode => {
            Ok(faster_mode(model, split, link, machine, options))
        }
        (Err(error), _) if may_change_mode => {
            let choice = (Parallelism::DeviceMap, "tensor parallel does not fit".into());
            place_group(model, dtype, machine, options, choice).or(Err(error))
        }
        (placed, _) => placed,
    }
}

pub(super) fn place_group(
    model: &Description,
    dtype: DType,
    machine: &Machine,
    options: &PlanOptions,
    (parallelism, mut reason): (Parallelism, String),
) -> Result<Plan, PlanError> {
    let attempts = with_less_memory(options, machine.is_cuda());
    let placed = attempts.iter().find_map(|options| {
        let placer = Placer::new(model, dtype, options, machine, parallelism);
        let (context, concurrency) = choose_context(model, options, &placer);
        Some((placer.place(context, concurrency)?, context, options))
    });
    let Some((Placement { ranks, token_capacity, paging }, context, fitted)) = placed else {
        let leanest = attempts.last().unwrap_or(options);
        let insufficient = InsufficientMemory::new(model, dtype, machine, leanest, parallelism);
        return Err(PlanError::DoesNotFit(Box::new(insufficient)));
    };

    let (slots, layers) = (machine.slots.len(), model.layers.len());
    if parallelism == Parallelism::DeviceMap && ranks.len() < slots {
        let cause = if ranks.len() == max_stages(model) {
            format!("the model has only {}", count(layers, "layer"))
        } else {
            "the rest have too little free memory".into()
        };
        reason += &format!(
            "; it uses {} of {}, as {cause}",
            ranks.len(),
            parallelism::devices(machine, slots)
        );
    }
    reason += &shortening_note(model, options, context);
    if let Some(tokens) = fitted.chunk_tokens.filter(|_| options.chunk_tokens.is_none()) {
        reason += &format!("; chunks are shortened to {tokens} tokens to fit");
    }
    if fitted.has_few_rows {
        reason += "; fewer sequences run at once to fit";
    }
    let mode = parallelism.mode();
    let fingerprint = fingerprint(model, dtype, options, mode, &ranks, machine);
    let row_capacity = match paging {
        Some(_) => Some(INVARIANT_ROWS),
        None => model.has_linear_attention().then_some(REFERENCE_ROWS),
    };
    Ok(Plan {
        mode,
        numerics: options.numerics(),
        transformers: options.transformers(),
        dtype,
        reason,
        ranks,
        context,
        token_capacity,
        row_capacity,
        paging,
        speculation: options.speculation(),
        fingerprint,
    })
}

fn shortening_note(model: &Description, options: &PlanOptions, context: usize) -> String {
    let own = options.context.unwrap_or(model.max_positions);
    let purpose = match context < wanted_context(model, options) {
        false if context == own => return String::new(),
        false => "by --cache-tokens",
        true if model.vision.is_some() && options.numerics().matches_transformers() => {
            "to fit, with room for a prompt that is all images"
        }
        true => "to fit",
    };
    format!("; the context is shortened from {own} to {context} tokens {purpose}")
}
