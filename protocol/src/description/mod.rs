//! A decoder as the ranks need to know it. A model family is a way to fill this in.

mod dtype;
mod tensors;

use serde::{Deserialize, Serialize};

pub use dtype::DType;
pub use tensors::{Part, TensorId, TensorSpec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The `model_type` of `config.json`. It is for messages: no arithmetic depends on it.
    pub family: String,
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub max_positions: usize,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    pub positions: Positions,
    pub activation: Activation,
    /// Whether the MLP multiplies its activation by a second projection.
    pub gated_mlp: bool,
    pub layout: Layout,
    /// Whether each query and key head is RMS-normalised before its rotation.
    pub qk_norm: bool,
    pub biases: Biases,
    /// Whether the head is the embedding matrix.
    pub tied_head: bool,
    /// Whether transformers has a tensor-parallel plan for the family.
    pub has_tp_plan: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// How many positions a token attends to, itself included. `None` is all of them.
    pub window: Option<usize>,
    /// The factor on query-key products.
    pub attention_scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NormKind {
    Rms,
    /// Mean and variance, with a bias.
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Positions {
    Rotary(Rope),
    /// A table of `max_positions` rows, added to the embeddings.
    Learned,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_positions: usize,
    },
    Yarn {
        factor: f64,
        /// The factor on cosines and sines, with the configuration's defaults already applied.
        attention_factor: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        original_positions: usize,
    },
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
}
