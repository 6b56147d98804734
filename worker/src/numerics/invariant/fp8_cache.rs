//! What the FP8 cache holds, on any device.
//!
//! Each head of a token has e4m3 codes and a scale, which is the first power of two above the head's
//! largest magnitude. A value is `code / 256 × scale`: the float16 with the code's bits, times the
//! scale. So large values do not saturate, small ones keep their precision, and no token or head
//! depends on another. A scale is stored as the exponent byte of its float32.
//!
//! No scale helps a key whose bias dwarfs the rest of it, as Qwen2.5's does, since three bits of
//! mantissa then hold only the bias. But a softmax is unchanged if all its keys lose the same vector.
//! Keys are therefore stored without their bias, in the dimensions that RoPE hardly turns.

use std::f32::consts::FRAC_PI_3;
use std::ops::RangeInclusive;

use crynux_protocol::plan::CacheDType;
use tch::Tensor;

use super::stage::Stage;

/// Scales are normal float16s, from 2^-14 to 2^15. Values saturate at 57,344.
pub const EXPONENTS: RangeInclusive<u32> = 127 - 14..=127 + 15;

/// The bias to take from a layer's keys, times RoPE's `mscale` in the dimensions that it turns.
pub struct KeyBias<'a> {
    /// The bias of the queries, keys and values.
    pub qkv: &'a Tensor,
    /// Pairs of a higher frequency are left as they are.
    pub max_frequency: f32,
}

impl<'a> KeyBias<'a> {
    pub fn of(stage: &'a Stage, layer: usize) -> Option<Self> {
        let (model, attention) = (&stage.model, *stage.settings(layer).attention()?);
        // A norm leaves no constant part, and a sink's score would not move with the keys'.
        let is_of_use = !attention.has_qk_norm && !attention.has_sinks;
        let bias = stage.layers[layer].mixer.qkv.bias.as_ref();
        let qkv = bias.filter(|_| stage.paging.dtype == CacheDType::Fp8 && is_of_use)?;
        // Up to this angle, a bias that has turned is no further from its start than from zero.
        Some(Self { qkv, max_frequency: FRAC_PI_3 / model.max_positions as f32 })
    }
}
