//! A decoder as the ranks need to know it. A model family is a way to fill this in.

mod bitsandbytes;
mod dtype;
mod format;
mod packing;
mod positions;
mod tensors;
mod vision;

use serde::{Deserialize, Serialize};

pub use bitsandbytes::{Bitsandbytes, FourBit, QuantType, Threshold};
pub use dtype::DType;
pub use format::*;
pub use packing::{Formats, Quantize};
pub use positions::{Positions, Rope, RopeScaling};
pub use tensors::{Part, TensorId, TensorSpec};
pub use vision::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The `model_type` of `config.json`. It is for messages: no arithmetic depends on it.
    pub family: String,
    pub vocab: usize,
    pub hidden: usize,
    /// The intermediate size of a dense MLP or a shared expert; with neither, that of the experts.
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub max_positions: usize,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    /// Whether each block's result is normalised too, before it joins the residual stream.
    pub result_norms: bool,
    /// The factor on token embeddings. It is rounded to the model's dtype first.
    pub embedding_scale: Option<f64>,
    pub positions: Positions,
    /// The RoPE of sliding-window layers, where that differs.
    pub window_rope: Option<Rope>,
    pub activation: Activation,
    /// Whether the MLP multiplies its activation by a second projection.
    pub gated_mlp: bool,
    pub layout: Layout,
    /// Whether each query and key head is RMS-normalised before RoPE.
    pub qk_norm: bool,
    /// Whether each query head is followed by as many gates, whose sigmoid scales its result.
    pub gated_attention: bool,
    pub biases: Biases,
    pub linear_attention: Option<LinearAttention>,
    pub experts: Option<Experts>,
    pub vision: Option<Vision>,
    /// The matrices that are quantised.
    pub formats: Formats,
    /// How bitsandbytes quantises it, if a Crynux task asks for that.
    pub bitsandbytes: Option<Bitsandbytes>,
    /// Whether the head is the embedding matrix.
    pub tied_head: bool,
    /// Whether it is the multi-token prediction head of another model, whose embedding and LM head
    /// it uses. Its input at a position is a projection of two norms side by side: of the next
    /// token's embedding, and of that model's hidden state after its final norm.
    pub is_prediction_head: bool,
    /// Whether transformers has a tensor-parallel plan for the family.
    pub has_tp_plan: bool,
    /// Whether that plan names the head. Most vision-language models' do not, and keep it whole.
    pub head_in_tp_plan: bool,
    /// Whether the language model's own configuration says that the head is tied. That of a vision
    /// model around it may disagree, and decides `tied_head`. Only the launcher reads this.
    #[serde(skip)]
    pub declares_tied_head: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// How many positions a token attends to, itself included. `None` is all of them.
    pub window: Option<usize>,
    /// The scale of the attention scores.
    pub attention_scale: f64,
    /// Whether it has [`LinearAttention`] in place of attention over a cache.
    pub is_linear: bool,
    /// Whether it has [`Experts`] in place of one MLP.
    pub is_sparse: bool,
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
}

/// Gated MLPs, of which a router's softmax picks some for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub active: usize,
    pub intermediate: usize,
    /// Whether the chosen probabilities are scaled to a sum of 1.
    pub renormalizes: bool,
    /// Whether the routing weights stay in float32, and are not rounded to the model's dtype.
    pub wide_weights: bool,
    /// Whether every token also takes the layer's dense MLP, scaled by a sigmoid gate.
    pub has_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NormKind {
    Rms,
    /// The scale is one more than the stored weight, and applies before any rounding.
    RmsFromOne,
    /// Mean and variance, with a bias.
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
    Gelu,
    /// The tanh approximation spelled out in single operations, each rounded.
    GeluNew,
    /// The tanh approximation as one operation.
    GeluTanh,
    Relu,
}

/// How a checkpoint stores a layer's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// `[outputs, inputs]`, with separate query, key and value matrices.
    Linear,
    /// Like `Linear`, but with fused matmuls: one for queries, keys and values, and one for the
    /// gate and `up`. They are still described, located and loaded as separate tensors.
    Joined,
    /// GPT-2's `[inputs, outputs]`, with query, key and value in one matrix.
    Conv1d,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl Description {
    /// How many query heads share one KV head.
    pub fn heads_per_kv(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn rope(&self) -> Option<&Rope> {
        match &self.positions {
            Positions::Rotary(rope) => Some(rope),
            Positions::Learned => None,
        }
    }

    /// The prediction head that such a model may have: one more layer, with full attention.
    pub fn prediction_head(&self) -> Self {
        let last = self.layers.last().map(|&it| Layer { window: None, is_linear: false, ..it });
        Self {
            layers: Vec::from_iter(last),
            linear_attention: None,
            vision: None,
            formats: Formats::default(),
            tied_head: false,
            is_prediction_head: true,
            ..self.clone()
        }
    }

    /// Whether a layer has the matrices of a dense MLP.
    pub fn has_dense_mlp(&self, layer: usize) -> bool {
        !self.layers[layer].is_sparse || self.experts.is_some_and(|experts| experts.has_shared)
    }
}

impl Layer {
    /// Attention to every position, and one MLP.
    pub fn plain(attention_scale: f64) -> Self {
        Self { window: None, attention_scale, is_linear: false, is_sparse: false }
    }
}

impl LinearAttention {
    /// How many value heads share one key head.
    pub fn values_per_key(&self) -> usize {
        self.value_heads / self.key_heads
    }
}
