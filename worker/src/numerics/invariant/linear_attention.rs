//! The sizes of a rank's shard of linear attention, and of the recurrent state of a row.

use crynux_protocol::description::LinearAttention;
use crynux_protocol::plan::LayerShard;

/// Added to the sum of squares when a query or a key is L2-normalised.
pub const L2_NORM_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct LinearAttentionShard {
    pub model: LinearAttention,
    pub key_heads: usize,
    pub value_heads: usize,
    /// The first value head's index among those that share its key head.
    pub group_offset: usize,
}

impl LinearAttentionShard {
    pub fn new(model: LinearAttention, shard: &LayerShard) -> Self {
        Self {
            model,
            key_heads: shard.kv_heads.len(),
            value_heads: shard.heads.len(),
            group_offset: shard.heads.start % model.values_per_key(),
        }
    }

    pub fn keys(&self) -> usize {
        self.key_heads * self.model.key_dim
    }

    pub fn values(&self) -> usize {
        self.value_heads * self.model.value_dim
    }

    /// The queries, keys and values, which are convolved.
    pub fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    /// How many floats a layer's recurrent state has. It holds each value head's matrix, and then
    /// the channels of the `taps - 1` latest positions, the oldest first.
    pub fn state_size(&self) -> usize {
        self.values() * self.model.key_dim + (self.model.taps - 1) * self.channels()
    }
}
