//! A decoder as the ranks need to know it. A model family is a way to fill this in.

mod bitsandbytes;
mod dtype;
mod feed_forward;
mod format;
mod mixer;
mod packing;
mod positions;
mod tensors;
mod vision;

use serde::{Deserialize, Serialize};

pub use bitsandbytes::{Bitsandbytes, FourBit, QuantType, Threshold};
pub use dtype::DType;
pub use feed_forward::*;
pub use format::*;
pub use mixer::*;
pub use packing::{Formats, Quantize};
pub use positions::{Rope, RopeScaling};
pub use tensors::{Part, TensorId, TensorSpec};
pub use vision::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The `model_type` of `config.json`. It is for messages: no arithmetic depends on it.
    pub family: String,
    pub vocab: usize,
    pub hidden: usize,
    /// The longest sequence that the model was made for.
    pub max_positions: usize,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    /// Whether transformers loads the norms' scales as float32 where the model is float16.
    pub keeps_norms_from_float16: bool,
    /// The factor on token embeddings. It is rounded to the model's dtype first.
    pub embedding_scale: Option<f64>,
    /// Tokens that `reference` embeds as another, each with that other. Gemma 4's placeholders
    /// become padding, even where no picture or sound replaces them.
    pub embedded_as: Vec<(u32, u32)>,
    /// Whether a table of `max_positions` rows is added to the embeddings.
    pub has_learned_positions: bool,
    /// The rotary settings that [`Attention::rope`] chooses from.
    pub ropes: Vec<Rope>,
    /// Soft-capping: a logit `x` becomes `cap × tanh(x / cap)`.
    pub logit_cap: Option<f64>,
    pub layout: Layout,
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
    /// Whether that plan splits the experts. Otherwise every rank holds them whole.
    pub experts_in_tp_plan: bool,
    /// Whether the language model's own configuration says that the head is tied. That of a vision
    /// model around it may disagree, and decides `tied_head`. Only the launcher reads this.
    #[serde(skip)]
    pub declares_tied_head: bool,
    /// Whether its configuration has settings that transformers 5.14 ignores. Only the launcher
    /// reads this.
    #[serde(skip)]
    pub needs_transformers_5_19: bool,
}

/// A mixer and a feed-forward, each of which takes a norm of the residual stream and adds to it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// Whether each block's result is normalised too, before it joins the residual stream.
    pub has_result_norms: bool,
    /// Whether the residual stream is multiplied by a learned scalar at the end of the layer.
    pub has_output_scale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NormKind {
    Rms,
    /// The scale applies before any rounding.
    RmsWide,
    /// The scale is one more than the stored weight, and applies before any rounding.
    RmsFromOne,
    /// Mean and variance, with a bias.
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
    Gelu,
    /// The tanh approximation spelled out in single operations, each rounded.
    GeluNew,
    /// The tanh approximation as one operation.
    GeluTanh,
    Relu,
    /// Only for a gated MLP: `gate × sigmoid(alpha × gate) × (up + 1)`, where the gate is at most
    /// `limit`, and so is the magnitude of `up`.
    ClampedSwiglu {
        alpha: f64,
        limit: f64,
    },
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

impl Description {
    /// A decoder with none of the options, and no tensor-parallel plan in transformers.
    pub fn new(vocab: usize, hidden: usize, max_positions: usize, norm: Norm) -> Self {
        Self {
            family: String::new(),
            vocab,
            hidden,
            max_positions,
            layers: Vec::new(),
            norm,
            keeps_norms_from_float16: false,
            embedding_scale: None,
            embedded_as: Vec::new(),
            has_learned_positions: false,
            ropes: Vec::new(),
            logit_cap: None,
            layout: Layout::Linear,
            vision: None,
            formats: Formats::default(),
            bitsandbytes: None,
            tied_head: false,
            is_prediction_head: false,
            has_tp_plan: false,
            head_in_tp_plan: false,
            experts_in_tp_plan: false,
            declares_tied_head: false,
            needs_transformers_5_19: false,
        }
    }

    /// The attention of each layer that has it.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(Layer::attention)
    }

    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Linear(_) => None,
        })
    }

    /// The layer whose heads a report names: the first with attention, if there is one.
    pub fn first_attention(&self) -> usize {
        self.layers.iter().position(|layer| layer.attention().is_some()).unwrap_or(0)
    }

    /// The experts, if the tensor belongs to one of them.
    pub fn experts_of(&self, id: TensorId) -> Option<&Experts> {
        self.layers[id.layer.filter(|_| id.part.is_of_expert())?].experts()
    }

    pub fn has_linear_attention(&self) -> bool {
        self.layers.iter().any(|layer| layer.linear_attention().is_some())
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.experts().is_some())
    }

    /// The prediction head that such a model may have: one more layer, with full attention.
    pub fn prediction_head(&self) -> Self {
        let attention = self.attentions().last().map(|&it| Attention { window: None, ..it });
        let layer = self.layers.last().zip(attention);
        let layer = layer.map(|(&last, it)| Layer { mixer: Mixer::Attention(it), ..last });
        Self {
            layers: Vec::from_iter(layer),
            vision: None,
            formats: Formats::default(),
            tied_head: false,
            is_prediction_head: true,
            ..self.clone()
        }
    }
}

impl Layer {
    pub fn new(mixer: Mixer, feed_forward: FeedForward) -> Self {
        Self { mixer, feed_forward, has_result_norms: false, has_output_scale: false }
    }

    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Linear(_) => None,
        }
    }

    pub fn linear_attention(&self) -> Option<&LinearAttention> {
        match &self.mixer {
            Mixer::Linear(linear) => Some(linear),
            Mixer::Attention(_) => None,
        }
    }

    /// See [`Attention::window`].
    pub fn window(&self) -> Option<usize> {
        self.attention()?.window
    }

    /// The MLP that every token takes: the dense one, or the shared expert.
    pub fn mlp(&self) -> Option<&Mlp> {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => Some(mlp),
            FeedForward::Experts(experts) => experts.shared.as_ref().map(|shared| &shared.mlp),
        }
    }

    pub fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        }
    }
}
