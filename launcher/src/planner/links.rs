//! Predicts which mode the links make faster, for numerics under which both give the same results.
//!
//! Tensor parallel divides the reading of the weights, and pays for it with all-gathers. A device
//! map sends next to nothing, but one task keeps only one of its cards busy.

use crynux_protocol::description::Description;
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::{LayerShard, Mode, Plan, RankPlan};

use super::RankCost;

/// Tasks that run at once, and the tokens of each one's prompt.
type Load = (usize, usize);
/// One chat, which tensor parallel speeds up on most links, and several agents, whose prompts slow
/// links can hold up for minutes.
const LOADS: [Load; 2] = [(1, 512), (8, 4096)];
const NEW_TOKENS: usize = 256;
/// About what an RTX 3090 or 4090 reaches.
const MEMORY_BYTES_PER_S: f64 = 850e9;
const FLOPS_PER_S: f64 = 100e12;
/// Our exchange's time for a small message, for links that were not measured.
const ASSUMED_LATENCY_S: f64 = 6e-6;

pub fn assumed_link_speed(bytes_per_s: f64) -> LinkSpeed {
    LinkSpeed { latency_s: ASSUMED_LATENCY_S, bytes_per_s }
}

/// What a tensor-parallel group under `invariant` gathers for one token. Bytes are those of the
/// results on each rank, with padding and the rank's own part.
pub struct Traffic {
    pub all_gathers: usize,
    pub layer_bytes: usize,
    pub logit_bytes: usize,
}

impl Traffic {
    pub fn of(model: &Description, plan: &Plan) -> Self {
        let gathered = |columns: &dyn Fn(&RankPlan) -> usize| {
            plan.world_size() * plan.ranks.iter().map(columns).max().unwrap_or_default()
        };
        let hidden = gathered(&|rank| rank.hidden.len());
        let mut widths = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            let of_layer = |columns: fn(&LayerShard) -> usize| {
                gathered(&|rank| columns(&rank.layer_shards[index]))
            };
            widths.extend([
                of_layer(|it| it.heads.len()) * layer.mixer.value_dim(),
                hidden,
                hidden,
            ]);
            widths.extend(layer.mlp().map(|_| of_layer(|it| it.intermediate.len())));
            let expert = of_layer(|it| it.expert_intermediate.len());
            widths.extend(layer.experts().map(|experts| experts.active * expert));
        }
        Self {
            all_gathers: widths.len() + 1,
            layer_bytes: widths.iter().sum::<usize>() * plan.dtype.bytes(),
            logit_bytes: gathered(&|rank| rank.vocab.len()) * size_of::<f32>(),
        }
    }
}

/// Whether `plan` gains more over `other` under one load than it loses under the other.
pub fn is_faster(model: &Description, plan: &Plan, other: &Plan, link: LinkSpeed) -> bool {
    let ratio = |load| seconds(model, plan, link, load) / seconds(model, other, link, load);
    LOADS.into_iter().map(ratio).product::<f64>() < 1.0
}

/// It leaves out what costs the same in both modes.
fn seconds(model: &Description, plan: &Plan, link: LinkSpeed, (batch, length): Load) -> f64 {
    let [tasks, prompt, new, ranks] =
        [batch, length, NEW_TOKENS, plan.world_size()].map(|it| it as f64);
    let transfer = |bytes: usize| bytes as f64 / link.bytes_per_s;
    let chunks = plan.paging.map_or(1, |it| length.div_ceil(it.chunk_tokens));
    let compute = |rank| {
        let cost = RankCost::of(model, plan, rank, batch, length, NEW_TOKENS);
        (
            (cost.prefill_flops / FLOPS_PER_S).max(transfer(chunks * rank.host_bytes as usize)),
            cost.step_bytes as f64 / MEMORY_BYTES_PER_S + transfer(cost.host_step_bytes as usize),
        )
    };
    let (prefill, step) = match plan.mode {
        Mode::TensorParallel => {
            let ((prefill, step), traffic) = (compute(&plan.ranks[0]), Traffic::of(model, plan));
            let received = transfer(traffic.layer_bytes) * (ranks - 1.0) / ranks;
            // In a step tags double the bytes, and a rank writes its part before it reads the rest.
            let tagged = 2.0 * tasks * transfer(traffic.layer_bytes + traffic.logit_bytes);
            (
                prefill + prompt * received,
                step + traffic.all_gathers as f64 * link.latency_s + tagged,
            )
        }
        Mode::DeviceMap => {
            let stages = plan.ranks.iter().map(compute);
            let (prefill, step) = stages.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
            let hops = (ranks - 1.0) * 2.0 * transfer(model.hidden * plan.dtype.bytes());
            // The stages work on several chunks at once, after the first has passed them all.
            let chunks = tasks * chunks as f64;
            let busy = (chunks + ranks - 1.0) / (chunks * ranks);
            ((prefill + prompt * hops) * busy, step + tasks * hops)
        }
    };
    tasks * prefill + new * step
}
