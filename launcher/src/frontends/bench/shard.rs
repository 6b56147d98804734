//! The collectives that `bench decode --shard-of` leaves out when it times one rank's shard.

use std::fmt;

use crynux_protocol::plan::RankPlan;
use serde::Serialize;

use crate::engine::Model;
use crate::util::units::Bytes;

/// What the whole group would exchange for one token, and a shard's timing leaves out.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OmittedCollectives {
    pub shard_of: usize,
    pub collectives_per_token: usize,
    /// The all-gathers' results on each rank, padding and the rank's own part included.
    pub gathered_bytes_per_token: u64,
}

impl OmittedCollectives {
    /// `whole` must be planned tensor parallel under `invariant`.
    pub fn of(whole: &Model) -> Self {
        let (model, plan) = (whole.description(), whole.plan());
        let gathered = |columns: fn(&RankPlan) -> usize| {
            plan.world_size() * plan.ranks.iter().map(columns).max().unwrap_or_default()
        };
        let hidden = gathered(|rank| rank.hidden.len());
        let mut widths = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            let attended = match model.linear_attention.filter(|_| layer.is_linear) {
                Some(linear) => gathered(|rank| rank.linear_heads.len()) * linear.value_dim,
                None => gathered(|rank| rank.heads.len()) * model.head_dim,
            };
            widths.extend([attended, hidden, hidden]);
            widths.extend(
                model.has_dense_mlp(index).then(|| gathered(|rank| rank.intermediate.len())),
            );
            let experts = model.experts.filter(|_| layer.is_sparse);
            widths.extend(
                experts.map(|it| it.active * gathered(|rank| rank.expert_intermediate.len())),
            );
        }
        let layers = widths.iter().sum::<usize>() * plan.dtype.bytes();
        let logits = gathered(|rank| rank.vocab.len()) * size_of::<f32>();
        Self {
            shard_of: plan.world_size(),
            collectives_per_token: widths.len() + 1,
            gathered_bytes_per_token: (layers + logits) as u64,
        }
    }
}

impl fmt::Display for OmittedCollectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "This is not the speed of {} ranks: it leaves out {} all-gathers a token, of {} in all.",
            self.shard_of,
            self.collectives_per_token,
            Bytes(self.gathered_bytes_per_token)
        )
    }
}
