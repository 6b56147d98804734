//! Says when results depend on which cards a plan takes, and in which order.

use crynux_protocol::plan::{Mode, Numerics, RankPlan};

use super::Machine;

/// NCCL sums in the order of its ring, which follows the cards' links. With two ranks there is only
/// one order.
pub fn ring_order_matters(numerics: Numerics, mode: Mode, world_size: usize) -> bool {
    numerics.all_reduces(mode) && world_size > 2
}

impl Machine {
    /// The UUIDs of these ranks' cards in order, or none if other cards give the same results.
    pub fn ring_cards(&self, numerics: Numerics, mode: Mode, ranks: &[RankPlan]) -> Vec<&str> {
        if !ring_order_matters(numerics, mode, ranks.len()) {
            return Vec::new();
        }
        ranks.iter().filter_map(|rank| self.slots[rank.slot].device.uuid()).collect()
    }
}
