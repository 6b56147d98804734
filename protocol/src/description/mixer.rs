//! The blocks that mix a layer's tokens, and the tensors of each.

use serde::{Deserialize, Serialize};

use super::tensors::TensorList;
use super::{Layout, Part};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mixer {
    Attention(Attention),
    Linear(LinearAttention),
}

/// Softmax attention over a cache of keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The scale of the scores.
    pub scale: f64,
    /// How many positions a token attends to, itself included. `None` is all of them.
    pub window: Option<usize>,
    /// An index into [`super::Description::ropes`].
    pub rope: Option<usize>,
    pub query_scaling: Option<QueryScaling>,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    /// Whether each query and key head is normalised before RoPE.
    pub has_qk_norm: bool,
    /// Whether each value head is RMS-normalised, with no scale.
    pub has_value_norm: bool,
    /// Whether the keys' projection gives the values too, before the norms and RoPE.
    pub values_share_projection: bool,
    /// Whether each query head is followed by as many gates, whose sigmoid scales its result.
    pub is_gated: bool,
    /// Whether each head has a learned score that joins the softmax, and has no value.
    pub has_sinks: bool,
    /// Whether an image token also attends to the later tokens of its picture.
    pub sees_whole_pictures: bool,
}

/// After RoPE, a query is multiplied by `1 + beta × ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueryScaling {
    pub beta: f64,
    pub period: usize,
}

/// The gated delta rule, after a causal convolution. A row keeps a state of fixed size: for each
/// value head a float32 matrix, and for each channel its latest inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinearAttention {
    /// There are as many query heads. Neighbouring value heads share one of each.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The convolution's kernel size.
    pub taps: usize,
    /// Whether [`Part::LinearInputs`] stands for the queries, keys, values and gates.
    pub joins_inputs: bool,
    /// Whether [`Part::BetaTimeStep`] stands for beta and the time step.
    pub joins_beta: bool,
}

impl Mixer {
    /// How many heads give a result, and how many key heads they share.
    pub fn heads(&self) -> [usize; 2] {
        match self {
            Self::Attention(attention) => [attention.heads, attention.kv_heads],
            Self::Linear(linear) => [linear.value_heads, linear.key_heads],
        }
    }

    /// The size of a head's result.
    pub fn value_dim(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.head_dim,
            Self::Linear(linear) => linear.value_dim,
        }
    }

    /// How many outputs the projections of queries, keys and values have.
    pub fn projection_sizes(&self) -> [usize; 3] {
        match self {
            Self::Attention(it) => {
                let keys = it.kv_heads * it.head_dim;
                [it.heads * it.query_rows(), keys, keys]
            }
            Self::Linear(it) => {
                let keys = it.key_heads * it.key_dim;
                [keys, keys, it.value_heads * it.value_dim]
            }
        }
    }

    pub(super) fn list(&self, tensors: &mut TensorList) {
        match self {
            Self::Attention(attention) => attention.list(tensors),
            Self::Linear(linear) => linear.list(tensors),
        }
    }
}

impl Attention {
    /// How many query heads share one KV head.
    pub fn heads_per_kv(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The rows of [`Part::Query`] that one head has.
    pub fn query_rows(&self) -> usize {
        self.head_dim * (1 + usize::from(self.is_gated))
    }

    fn list(&self, tensors: &mut TensorList) {
        let hidden = tensors.model.hidden;
        let (queries, keys) = (self.heads * self.query_rows(), self.kv_heads * self.head_dim);
        let separate = [(Part::Query, queries), (Part::Key, keys), (Part::Value, keys)];
        let projections = match tensors.model.layout {
            Layout::Conv1d => &[(Part::QueryKeyValue, queries + 2 * keys)],
            _ if self.values_share_projection => &separate[..2],
            _ => &separate[..],
        };
        for &(part, outputs) in projections {
            tensors.projection(part, hidden, outputs, self.has_qkv_bias);
        }
        if self.has_qk_norm {
            tensors.weight(Part::QueryNorm, &[self.head_dim]);
            tensors.weight(Part::KeyNorm, &[self.head_dim]);
        }
        if self.has_sinks {
            tensors.weight(Part::Sinks, &[self.heads]);
        }
        let values = self.heads * self.head_dim;
        tensors.projection(Part::AttentionOutput, values, hidden, self.has_output_bias);
    }
}

impl LinearAttention {
    /// How many value heads share one key head.
    pub fn values_per_key(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The rows of [`Part::LinearInputs`] that one key head has.
    pub fn input_rows(&self) -> usize {
        2 * (self.key_dim + self.values_per_key() * self.value_dim)
    }

    fn list(&self, tensors: &mut TensorList) {
        let Self { key_heads, value_heads, key_dim, value_dim, taps, .. } = *self;
        let (hidden, keys, values) =
            (tensors.model.hidden, key_heads * key_dim, value_heads * value_dim);
        for (projection, convolution, channels) in [
            (Part::LinearQuery, Part::QueryConv, keys),
            (Part::LinearKey, Part::KeyConv, keys),
            (Part::LinearValue, Part::ValueConv, values),
        ] {
            if !self.joins_inputs {
                tensors.weight(projection, &[channels, hidden]);
            }
            tensors.weight(convolution, &[channels, taps]);
        }
        match self.joins_inputs {
            true => tensors.weight(Part::LinearInputs, &[key_heads * self.input_rows(), hidden]),
            false => tensors.weight(Part::LinearGate, &[values, hidden]),
        }
        if self.joins_beta {
            tensors.weight(Part::BetaTimeStep, &[2 * value_heads, hidden]);
        } else {
            tensors.weight(Part::Beta, &[value_heads, hidden]);
            tensors.weight(Part::TimeStep, &[value_heads, hidden]);
        }
        tensors.weight(Part::TimeStepBias, &[value_heads]);
        tensors.weight(Part::Decay, &[value_heads]);
        tensors.weight(Part::LinearNorm, &[value_dim]);
        tensors.weight(Part::LinearOutput, &[hidden, values]);
    }
}
