//! The minimum bytes that a rank reads in a decode step, and its FLOPs in a prefill.

use crynux_protocol::description::Description;
use crynux_protocol::plan::{Plan, RankPlan};

pub struct RankCost {
    pub step_bytes: u64,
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
        // The weights that so many tokens use between them, if they choose experts at random.
        let used_by = |tokens: usize| {
            let skipped = model.experts.map_or(0.0, |it| 1.0 - it.active as f64 / it.count as f64);
            let used = shards.iter().filter(|shard| shard.tensor.id.layer.is_some()).map(|shard| {
                let chance = if shard.tensor.id.part.is_of_expert() {
                    1.0 - skipped.powi(tokens as i32)
                } else {
                    1.0
                };
                shard.elements() as f64 * chance
            });
            used.sum::<f64>() as u64
        };
        let head = if rank.samples { rank.vocab.len() * model.hidden } else { 0 } as u64;
        let (mut cache, mut attention) = (0, 0.0);
        for layer in model.layers[rank.layers.clone()].iter().filter(|layer| !layer.is_linear) {
            let window = layer.window.unwrap_or(usize::MAX);
            cache += 2 * rank.kv_heads.len() * model.head_dim * window.min(prompt + new / 2);
            attention += (4 * rank.heads.len() * model.head_dim * prompt) as f64
                * window.min(prompt / 2) as f64;
        }
        Self {
            step_bytes: (used_by(batch) + head + (batch * cache) as u64)
                * plan.dtype.bytes() as u64,
            prefill_flops: 2.0 * (used_by(1) as f64 * prompt as f64 + head as f64) + attention,
        }
    }
}
