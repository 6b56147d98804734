//! Chooses the mode and world size, by the stock worker's rule under `reference`. Free memory plays
//! no part.

use crynux_protocol::description::{Description, Layer};
use crynux_protocol::plan::{Mode, Transformers};

use super::options::{ModeChoice, PlanOptions, TpFallback};
use super::plan::PlanError;
use crate::devices::{Machine, Platform};
use crate::util::units::count;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parallelism {
    TensorParallel { world_size: usize },
    DeviceMap,
}

impl Parallelism {
    pub fn mode(self) -> Mode {
        match self {
            Self::TensorParallel { .. } => Mode::TensorParallel,
            Self::DeviceMap => Mode::DeviceMap,
        }
    }
}

/// Returns the choice, and the plan's `reason` for it.
pub fn choose(
    model: &Description,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(Parallelism, String), PlanError> {
    if options.mode == ModeChoice::DeviceMap {
        return Ok((Parallelism::DeviceMap, "--mode asks for a device map".into()));
    }
    let split =
        tensor_parallel(model, machine, options).and_then(|split| match model.bitsandbytes {
            Some(_) => Err("bitsandbytes' matrices cannot be split".into()),
            None => Ok(split),
        });
    match split {
        Ok((world_size, reason)) => Ok((Parallelism::TensorParallel { world_size }, reason)),
        Err(obstacle) if options.mode == ModeChoice::Auto => Ok((Parallelism::DeviceMap, obstacle)),
        Err(obstacle) => Err(PlanError::NoTensorParallel(obstacle)),
    }
}

/// Whether the options and the model's sizes call for tensor parallel, quantised or not.
pub fn calls_for_tensor_parallel(
    model: &Description,
    machine: &Machine,
    options: &PlanOptions,
) -> bool {
    options.allows_tensor_parallel()
        && tensor_parallel(model, &machine.one_replica(), options).is_ok()
}

/// A tensor-parallel world size and its reason, or why there is none.
fn tensor_parallel(
    model: &Description,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(usize, String), String> {
    let slots = machine.slots.len();
    let all = devices(machine, slots);
    if slots == 1 {
        return Err(format!("there is only {all}"));
    }
    if machine.platform == Platform::Windows {
        return Err("Windows has no tensor parallel".into());
    }
    if options.numerics().is_split_invariant() {
        return invariant_world_size(model, machine);
    }
    if !model.has_tp_plan {
        return Err(format!("{} models have no tensor-parallel plan", model.family));
    }
    let indivisible = |ranks| indivisible_size(model, options.transformers(), ranks);
    let [heads, kv_heads] = model.layers[model.first_attention()].mixer.heads();
    let Some(size) = indivisible(slots) else {
        let sizes = format!("{heads} attention heads, {kv_heads} KV heads and all other sizes");
        return Ok((slots, format!("{all} divide {sizes}")));
    };

    let obstacle = format!("{all} do not divide {size}");
    let valid: Vec<usize> = (2..=kv_heads).filter(|&ranks| indivisible(ranks).is_none()).collect();
    match (options.tp_fallback, valid.iter().rfind(|&&ranks| ranks < slots)) {
        (TpFallback::ReduceGpus, Some(&fewer)) => {
            Ok((fewer, format!("{obstacle}, so tensor parallel uses {fewer} of them")))
        }
        _ => Err(format!("{obstacle} ({})", valid_world_sizes(&valid))),
    }
}

/// Under `invariant` a rank needs only one head, and one row of each matrix. Returns the most ranks
/// that can have those, and what limits them.
pub fn most_invariant_ranks(model: &Description) -> (usize, String) {
    let layers = || model.layers.iter();
    let mlps = layers().flat_map(|it| [it.mlp(), it.experts().map(|experts| &experts.mlp)]);
    let rows =
        mlps.flatten().map(|it| it.intermediate).fold(model.hidden.min(model.vocab), Ord::min);
    let heads = layers().map(|layer| layer.mixer.heads()[0]).fold(usize::MAX, Ord::min);
    if rows < heads {
        (rows, format!("a matrix of only {}", count(rows, "row")))
    } else {
        (heads, format!("only {}", count(heads, "attention head")))
    }
}

fn invariant_world_size(model: &Description, machine: &Machine) -> Result<(usize, String), String> {
    let slots = machine.slots.len();
    let all = devices(machine, slots);
    let (most, limit) = most_invariant_ranks(model);
    match most {
        1 => Err(format!("the model has {limit}")),
        _ if most < slots => {
            Ok((most, format!("the model has {limit}, so tensor parallel uses {most} of {all}")))
        }
        _ => {
            let one = device_noun(machine);
            Ok((slots, format!("results on {all} are identical to one {one}'s")))
        }
    }
}

/// The first of the model's sizes that `ranks` does not divide, in words.
fn indivisible_size(
    model: &Description,
    transformers: Transformers,
    ranks: usize,
) -> Option<String> {
    // The stock worker asks this even of a tied head that is never split.
    let vocab_must_divide = model.head_in_tp_plan || transformers.splits_embedding(model);
    let fails = |size: usize| !size.is_multiple_of(ranks);
    let first = |size: fn(&Layer) -> Option<usize>| {
        model.layers.iter().filter_map(size).find(|&size| fails(size))
    };
    let linear =
        model.layers.iter().filter_map(Layer::linear_attention).find(|linear| {
            fails(linear.value_heads) || fails(2 * linear.key_heads * linear.key_dim)
        });
    let sizes = [
        first(|it| Some(it.attention()?.heads)).map(|heads| count(heads, "attention head")),
        first(|it| Some(it.attention()?.kv_heads)).map(|heads| count(heads, "KV head")),
        fails(model.hidden).then(|| format!("a hidden size of {}", model.hidden)),
        first(|it| Some(it.mlp()?.intermediate)).map(|it| format!("an intermediate size of {it}")),
        (vocab_must_divide && fails(model.vocab))
            .then(|| format!("a vocabulary of {}", model.vocab)),
        first(|it| Some(it.experts()?.mlp.intermediate)).map(|it| format!("experts of size {it}")),
        linear.map(|it| format!("linear attention with {}", count(it.value_heads, "head"))),
    ];
    sizes.into_iter().flatten().next()
}

fn valid_world_sizes(valid: &[usize]) -> String {
    match valid {
        [] => "no number of ranks divides every size".into(),
        [only] => format!("tensor parallel needs {only}"),
        [rest @ .., last] => {
            let rest: Vec<_> = rest.iter().map(usize::to_string).collect();
            format!("tensor parallel needs {} or {last}", rest.join(", "))
        }
    }
}

/// `3 GPUs`, `1 CPU rank`.
pub fn devices(machine: &Machine, number: usize) -> String {
    count(number, device_noun(machine))
}

fn device_noun(machine: &Machine) -> &'static str {
    match (machine.is_cuda(), machine.shares_a_card()) {
        (false, _) => "CPU rank",
        (true, false) => "GPU",
        (true, true) => "GPU rank",
    }
}
