//! The weights of a layer's attention, over a cache or linear.

use std::ops::Range;

use crynux_protocol::description::{self, Attention, Layout, LinearAttention, Part, TensorId};
use crynux_protocol::plan::LayerShard;
use tch::Tensor;

use super::layer::{LayerLoader, Linear};
use crate::error::Result;
use crate::weights::Rows;

pub struct Mixer {
    /// The rank's query heads, then its key heads, any value heads, and any gates. In linear
    /// attention each value head's beta follows, and then each one's dt.
    pub qkv: Linear,
    /// The norms of the queries and of the keys.
    pub head_norms: Option<[Tensor; 2]>,
    pub sinks: Option<Tensor>,
    pub linear_attention: Option<LinearAttentionWeights>,
    pub output: Linear,
}

/// The weights of linear attention between its two projections.
pub struct LinearAttentionWeights {
    /// `[taps, channels]`, the oldest position's first.
    pub conv_weight: Tensor,
    pub dt_bias: Tensor,
    pub a_log: Tensor,
    pub norm: Tensor,
}

impl Mixer {
    pub fn load(
        settings: description::Mixer,
        layout: Layout,
        shard: &LayerShard,
        parts: &mut LayerLoader,
    ) -> Result<Self> {
        let (qkv, linear_attention, output) = match settings {
            description::Mixer::Attention(attention) => {
                (attention_rows(attention, layout, shard, parts), None, Part::AttentionOutput)
            }
            description::Mixer::Linear(linear) => {
                let weights = LinearAttentionWeights::load(parts)?;
                (linear_rows(linear, shard, parts), Some(weights), Part::LinearOutput)
            }
        };
        let norms = parts.optional(Part::QueryNorm)?.zip(parts.optional(Part::KeyNorm)?);
        Ok(Self {
            qkv: Linear::load(&qkv, false, parts.loader)?,
            head_norms: norms.map(Into::into),
            sinks: parts.optional(Part::Sinks)?,
            linear_attention,
            output: parts.affine(&[output], false)?,
        })
    }
}

impl LinearAttentionWeights {
    fn load(parts: &mut LayerLoader) -> Result<Self> {
        let taps = [Part::QueryConv, Part::KeyConv, Part::ValueConv];
        let taps = parts.loader.stacked(taps.map(|part| TensorId::weight(parts.layer, part)))?;
        Ok(Self {
            conv_weight: taps.f_tr()?.f_contiguous()?,
            dt_bias: parts.weight(Part::TimeStepBias)?,
            a_log: parts.weight(Part::Decay)?,
            norm: parts.weight(Part::LinearNorm)?,
        })
    }
}

fn attention_rows(
    attention: Attention,
    layout: Layout,
    shard: &LayerShard,
    parts: &LayerLoader,
) -> Vec<Rows> {
    let Attention { heads, kv_heads, head_dim, .. } = attention;
    let of_heads = |part: Part, first: usize, own: &Range<usize>| {
        parts.rows(part, (first + own.start) * head_dim, own.len() * head_dim)
    };
    let projections = 2 - usize::from(attention.values_share_projection);
    let keys_and_values = [Part::Key, Part::Value].map(|part| parts.all_rows(part));
    let keys_and_values = keys_and_values.into_iter().take(projections);
    // Each head's queries are followed by its gates.
    let every_other = |first: usize| {
        (0..shard.heads.len()).map(move |head| of_heads(Part::Query, first + 2 * head, &(0..1)))
    };
    match (layout, attention.is_gated) {
        (Layout::Conv1d, _) => vec![
            of_heads(Part::QueryKeyValue, 0, &shard.heads),
            of_heads(Part::QueryKeyValue, heads, &shard.kv_heads),
            of_heads(Part::QueryKeyValue, heads + kv_heads, &shard.kv_heads),
        ],
        (_, true) => every_other(0).chain(keys_and_values).chain(every_other(1)).collect(),
        (_, false) => [parts.all_rows(Part::Query)].into_iter().chain(keys_and_values).collect(),
    }
}

fn linear_rows(linear: LinearAttention, shard: &LayerShard, parts: &LayerLoader) -> Vec<Rows> {
    use Part::*;
    let (LinearAttention { key_dim, value_dim, .. }, group) = (linear, linear.values_per_key());
    let of_keys = |first: usize| {
        let rows = move |key| parts.rows(LinearInputs, key * linear.input_rows() + first, key_dim);
        (0..shard.kv_heads.len()).map(rows)
    };
    // In a joined part each key head has `stride` rows, in which these start at `first`.
    let of_values = |part: Part, stride: usize, first: usize, size: usize| {
        shard.heads.clone().map(move |head| {
            let key = head / group - shard.kv_heads.start;
            parts.rows(part, key * stride + first + head % group * size, size)
        })
    };
    let inputs: Vec<_> = match linear.joins_inputs {
        true => {
            let values = [0, group * value_dim].into_iter().flat_map(|first| {
                of_values(LinearInputs, linear.input_rows(), 2 * key_dim + first, value_dim)
            });
            of_keys(0).chain(of_keys(key_dim)).chain(values).collect()
        }
        false => {
            [LinearQuery, LinearKey, LinearValue, LinearGate].map(|it| parts.all_rows(it)).into()
        }
    };
    let rates: Vec<_> = match linear.joins_beta {
        true => [0, group]
            .into_iter()
            .flat_map(|it| of_values(BetaTimeStep, 2 * group, it, 1))
            .collect(),
        false => [Beta, TimeStep].map(|part| parts.all_rows(part)).into(),
    };
    [inputs, rates].concat()
}
