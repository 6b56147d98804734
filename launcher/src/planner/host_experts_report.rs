//! A plan's experts in host memory, and what they cost.

use std::fmt;

use crynux_protocol::description::Description;
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::{Mode, Plan};
use serde::Serialize;

use super::work::host_step_bytes;
use crate::util::units::Bytes;

/// PCIe 4 x16, for links that were not measured.
const ASSUMED_BYTES_PER_S: f64 = 24e9;
/// Links that are faster than PCIe 5 x16 lead to other cards, and not to the host.
const MAX_BYTES_PER_S: f64 = 64e9;

#[derive(Clone, Debug, Serialize)]
pub struct HostExpertsReport {
    /// Of the experts of all layers.
    pub share: f64,
    /// Over all ranks.
    pub host_bytes: u64,
    /// What a token waits for, if it chooses experts at random: the bytes over the busiest link, or
    /// in a device map over each in turn.
    pub bytes_per_token: u64,
    pub link_bytes_per_s: f64,
    /// One task's speed if those reads took all the time.
    pub limit_tokens_per_s: f64,
}

impl HostExpertsReport {
    pub fn new(model: &Description, plan: &Plan, links: Option<LinkSpeed>) -> Option<Self> {
        let host_bytes = plan.ranks.iter().map(|rank| rank.host_bytes).sum();
        let layers = model.layers.iter().zip(&plan.ranks[0].layer_shards);
        let counts = layers.filter_map(|(it, own)| Some((own.host_experts, it.experts()?.count)));
        let (moved, all) = counts.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let each = plan.ranks.iter().map(|rank| host_step_bytes(model, rank, 1));
        let bytes_per_token = match plan.mode {
            Mode::TensorParallel => each.max()?,
            Mode::DeviceMap => each.sum(),
        };
        let rate = links.map(|link| link.bytes_per_s).filter(|&rate| rate <= MAX_BYTES_PER_S);
        let link_bytes_per_s = rate.unwrap_or(ASSUMED_BYTES_PER_S);
        (moved > 0).then(|| Self {
            share: moved as f64 / all as f64,
            host_bytes,
            bytes_per_token,
            link_bytes_per_s,
            limit_tokens_per_s: link_bytes_per_s / bytes_per_token as f64,
        })
    }
}

impl fmt::Display for HostExpertsReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.0}% of the experts ({}) are in host memory: if all are used equally, a token waits \
             for {} over a link, which at {:.1} GB/s allows {:.0} tokens/s",
            (self.share * 100.0).max(1.0),
            Bytes(self.host_bytes),
            Bytes(self.bytes_per_token),
            self.link_bytes_per_s / 1e9,
            self.limit_tokens_per_s
        )
    }
}
