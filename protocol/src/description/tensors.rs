//! The tensors that a description implies, named by their role and not by any checkpoint.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Description, Experts, Layout, LinearAttention, NormKind, Positions, Vision};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Part {
    Embedding,
    PositionEmbedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryKeyValue,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    LinearQuery,
    LinearKey,
    LinearValue,
    /// The causal convolution's weights, `[channels, taps]`, for the three above.
    QueryConv,
    KeyConv,
    ValueConv,
    /// Projects the gate of the heads' norm.
    LinearGate,
    /// Projects the delta rule's beta: how strongly each head writes to its state.
    Beta,
    /// Projects each head's time step, by which its state decays.
    TimeStep,
    TimeStepBias,
    /// The logarithm of each head's decay rate (`A_log`).
    Decay,
    /// A plain RMS norm, whatever the model's others are.
    LinearNorm,
    LinearOutput,
    AttentionResultNorm,
    MlpNorm,
    Gate,
    Up,
    Down,
    Router,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    /// The shared expert's gate, `[1, hidden]`.
    SharedGate,
    MlpResultNorm,
    FinalNorm,
    Head,
    /// One of [`super::Vision::tensors`].
    Vision,
    /// One of [`crate::diffusion::Pipeline::tensors`], whose unit is the layer.
    Pipeline,
    /// See [`Description::is_prediction_head`].
    EmbeddingNorm,
    HiddenNorm,
    InputProjection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TensorId {
    /// `None` for the tensors before and after the layers.
    pub layer: Option<usize>,
    pub part: Part,
    pub bias: bool,
    /// Which expert, or which of the vision tower's tensors. Otherwise 0.
    pub item: usize,
}

impl Part {
    pub fn is_of_expert(self) -> bool {
        matches!(self, Self::ExpertGate | Self::ExpertUp | Self::ExpertDown)
    }
}

impl TensorId {
    pub fn weight(layer: Option<usize>, part: Part) -> Self {
        Self { layer, part, bias: false, item: 0 }
    }

    pub fn bias(layer: Option<usize>, part: Part) -> Self {
        Self { layer, part, bias: true, item: 0 }
    }

    pub fn item(layer: Option<usize>, part: Part, item: usize) -> Self {
        Self { layer, part, bias: false, item }
    }
}

/// A tensor and its shape. Only the vision tower's have more than two dimensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub id: TensorId,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }

    /// The length of a row, when it is seen as a matrix.
    pub fn columns(&self) -> usize {
        self.shape[1..].iter().product()
    }
}

impl Description {
    /// Every tensor of the model, in the order of a forward pass. A tied head is not listed.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        self.tensors_with(0..self.layers.len())
    }

    /// The tensors of some layers, and all those that belong to none.
    pub fn tensors_with(&self, layers: Range<usize>) -> Vec<TensorSpec> {
        let mut list = TensorList { model: self, layer: None, tensors: Vec::new() };
        for (item, (_, shape)) in self.vision.iter().flat_map(Vision::tensors).enumerate() {
            list.tensors.push(TensorSpec { id: TensorId::item(None, Part::Vision, item), shape });
        }
        if self.is_prediction_head {
            list.norm(Part::EmbeddingNorm);
            list.norm(Part::HiddenNorm);
            list.weight(Part::InputProjection, &[self.hidden, 2 * self.hidden]);
        } else {
            list.weight(Part::Embedding, &[self.vocab, self.hidden]);
        }
        if self.positions == Positions::Learned {
            list.weight(Part::PositionEmbedding, &[self.max_positions, self.hidden]);
        }
        layers.for_each(|layer| list.add_layer(layer));
        list.layer = None;
        list.norm(Part::FinalNorm);
        if !self.tied_head && !self.is_prediction_head {
            list.weight(Part::Head, &[self.vocab, self.hidden]);
        }
        list.tensors
    }

    pub fn parameters(&self) -> u64 {
        self.tensors().iter().map(TensorSpec::elements).sum()
    }
}

struct TensorList<'a> {
    model: &'a Description,
    layer: Option<usize>,
    tensors: Vec<TensorSpec>,
}

impl TensorList<'_> {
    fn add_layer(&mut self, index: usize) {
        let (model, layer) = (self.model, self.model.layers[index]);
        self.layer = Some(index);
        self.norm(Part::AttentionNorm);
        match model.linear_attention.filter(|_| layer.is_linear) {
            Some(linear) => self.linear_attention(linear),
            None => self.attention(),
        }
        self.norm(Part::MlpNorm);
        if model.has_dense_mlp(index) {
            self.mlp();
        }
        if let Some(experts) = model.experts.filter(|_| layer.is_sparse) {
            self.experts(experts);
        }
        if model.result_norms {
            self.norm(Part::AttentionResultNorm);
            self.norm(Part::MlpResultNorm);
        }
    }

    fn linear_attention(&mut self, linear: LinearAttention) {
        let LinearAttention { key_heads, value_heads, key_dim, value_dim, taps } = linear;
        let (hidden, keys, values) =
            (self.model.hidden, key_heads * key_dim, value_heads * value_dim);
        for (projection, convolution, channels) in [
            (Part::LinearQuery, Part::QueryConv, keys),
            (Part::LinearKey, Part::KeyConv, keys),
            (Part::LinearValue, Part::ValueConv, values),
        ] {
            self.weight(projection, &[channels, hidden]);
            self.weight(convolution, &[channels, taps]);
        }
        self.weight(Part::LinearGate, &[values, hidden]);
        self.weight(Part::Beta, &[value_heads, hidden]);
        self.weight(Part::TimeStep, &[value_heads, hidden]);
        self.weight(Part::TimeStepBias, &[value_heads]);
        self.weight(Part::Decay, &[value_heads]);
        self.weight(Part::LinearNorm, &[value_dim]);
        self.weight(Part::LinearOutput, &[hidden, values]);
    }

    fn experts(&mut self, Experts { count, intermediate, has_shared, .. }: Experts) {
        let (layer, hidden) = (self.layer, self.model.hidden);
        self.weight(Part::Router, &[count, hidden]);
        if has_shared {
            self.weight(Part::SharedGate, &[1, hidden]);
        }
        let (up, down) = ([intermediate, hidden], [hidden, intermediate]);
        let parts = [(Part::ExpertGate, up), (Part::ExpertUp, up), (Part::ExpertDown, down)];
        for expert in 0..count {
            self.tensors.extend(parts.map(|(part, shape)| TensorSpec {
                id: TensorId::item(layer, part, expert),
                shape: shape.to_vec(),
            }));
        }
    }

    fn attention(&mut self) {
        let model = self.model;
        let queries = model.heads * model.head_dim;
        let keys = model.kv_heads * model.head_dim;
        let gated = queries * (1 + usize::from(model.gated_attention));
        let projections: &[_] = match model.layout {
            Layout::Linear | Layout::Joined => {
                &[(Part::Query, gated), (Part::Key, keys), (Part::Value, keys)]
            }
            Layout::Conv1d => &[(Part::QueryKeyValue, queries + 2 * keys)],
        };
        for &(part, outputs) in projections {
            self.projection(part, model.hidden, outputs, model.biases.qkv);
        }
        if model.qk_norm {
            self.weight(Part::QueryNorm, &[model.head_dim]);
            self.weight(Part::KeyNorm, &[model.head_dim]);
        }
        let biased = model.biases.attention_output;
        self.projection(Part::AttentionOutput, queries, model.hidden, biased);
    }

    fn mlp(&mut self) {
        let Description { hidden, intermediate, biases, .. } = *self.model;
        if self.model.gated_mlp {
            self.projection(Part::Gate, hidden, intermediate, biases.mlp);
        }
        self.projection(Part::Up, hidden, intermediate, biases.mlp);
        self.projection(Part::Down, intermediate, hidden, biases.mlp);
    }

    fn norm(&mut self, part: Part) {
        self.weight(part, &[self.model.hidden]);
        if self.model.norm.kind == NormKind::Layer {
            self.bias(part, self.model.hidden);
        }
    }

    fn projection(&mut self, part: Part, inputs: usize, outputs: usize, biased: bool) {
        match self.model.layout {
            Layout::Linear | Layout::Joined => self.weight(part, &[outputs, inputs]),
            Layout::Conv1d => self.weight(part, &[inputs, outputs]),
        }
        if biased {
            self.bias(part, outputs);
        }
    }

    fn weight(&mut self, part: Part, shape: &[usize]) {
        let id = TensorId::weight(self.layer, part);
        self.tensors.push(TensorSpec { id, shape: shape.to_vec() });
    }

    fn bias(&mut self, part: Part, size: usize) {
        let id = TensorId::bias(self.layer, part);
        self.tensors.push(TensorSpec { id, shape: vec![size] });
    }
}
