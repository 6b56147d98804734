//! The minimum bytes that a rank reads in a decode step, and its FLOPs in a prefill.

use crynux_protocol::description::{Description, Experts, Layer, Part};
use crynux_protocol::plan::{Plan, RankPlan, Shard};

pub struct RankCost {
    pub step_bytes: u64,
    /// Those of them that it reads from host memory.
    pub host_step_bytes: u64,
    pub prefill_flops: f64,
}

impl RankCost {
    pub fn of(
        model: &Description,
        plan: &Plan,
        rank: &RankPlan,
        batch: usize,
        prompt: usize,
        new: usize,
    ) -> Self {
        let shards = rank.shards(model, plan.numerics);
        // The size of the weights that so many tokens use, if they choose experts at random.
        let used_by = |tokens: usize, size: &dyn Fn(&Shard) -> u64| {
            let used = shards.iter().filter(|shard| shard.tensor.id.layer.is_some()).map(|shard| {
                let experts = model.experts_of(shard.tensor.id);
                size(shard) as f64 * experts.map_or(1.0, |experts| chosen_share(experts, tokens))
            });
            used.sum::<f64>() as u64
        };
        let bytes = |shard: &Shard| shard.bytes(model, plan.dtype);
        // A rank may hold all of a tied head, and multiplies only its own rows.
        let part = if model.tied_head { Part::Embedding } else { Part::Head };
        let head = shards.iter().find(|shard| rank.samples && shard.tensor.id.part == part);
        let head = head.map(|head| Shard { rows: rank.vocab.clone(), ..head.clone() });
        let (head, head_bytes) = head.map_or((0, 0), |head| (head.elements(), bytes(&head)));
        let cache_dtype = plan.paging.map(|paging| paging.dtype).unwrap_or_default();
        let (mut cache, mut attention) = (0, 0.0);
        for index in rank.layers.clone() {
            let Some(layer) = model.layers[index].attention() else { continue };
            let (own, window) = (&rank.layer_shards[index], layer.window.unwrap_or(usize::MAX));
            let head_bytes = cache_dtype.head_bytes(layer.head_dim, plan.dtype);
            cache += 2 * own.kv_heads.len() * head_bytes * window.min(prompt + new / 2);
            attention += (4 * own.heads.len() * layer.head_dim * prompt) as f64
                * window.min(prompt / 2) as f64;
        }
        let per_token = used_by(1, &Shard::elements);
        Self {
            step_bytes: used_by(batch, &bytes) + head_bytes + (batch * cache) as u64,
            host_step_bytes: host_step_bytes(model, rank, batch),
            prefill_flops: 2.0 * (per_token as f64 * prompt as f64 + head as f64) + attention,
        }
    }
}

/// What a step of `tokens` reads from host memory, if they choose experts at random.
pub fn host_step_bytes(model: &Description, rank: &RankPlan, tokens: usize) -> u64 {
    let experts = model.layers.iter().find_map(Layer::experts);
    (rank.host_bytes as f64 * experts.map_or(0.0, |it| chosen_share(it, tokens))) as u64
}

fn chosen_share(experts: &Experts, tokens: usize) -> f64 {
    1.0 - (1.0 - experts.active as f64 / experts.count as f64).powi(tokens as i32)
}
