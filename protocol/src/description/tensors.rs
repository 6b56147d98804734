//! The tensors that a description implies, named by their role and not by any checkpoint.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{DType, Description, Layout, NormKind, Vision};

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
    Sinks,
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
    /// For each key head in turn: its queries, its keys, and its value heads' values and gates.
    LinearInputs,
    /// For each key head in turn: its value heads' betas, and their time steps.
    BetaTimeStep,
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
    RouterNorm,
    /// It stays in float32.
    ChoiceBias,
    ExpertScales,
    ExpertNorm,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    /// The shared expert's gate, `[1, hidden]`.
    SharedGate,
    ExpertResultNorm,
    SharedResultNorm,
    MlpResultNorm,
    /// See [`super::Layer::has_output_scale`].
    OutputScale,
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

    /// Whether it is a projection of a mixer or of the MLP that every token takes.
    pub fn is_projection(self) -> bool {
        use Part::*;
        matches!(self, Query | Key | Value | QueryKeyValue | AttentionOutput | Gate | Up | Down)
            || matches!(self, LinearQuery | LinearKey | LinearValue | LinearGate | LinearOutput)
            || matches!(self, LinearInputs | Beta | TimeStep | BetaTimeStep)
    }

    /// What a rank keeps it in, unless it is quantised.
    pub fn dtype(self, model: DType) -> DType {
        if self == Self::ChoiceBias { DType::Float32 } else { model }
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
        let mut list = TensorList { model: self, layer: None, item: 0, tensors: Vec::new() };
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
        if self.has_learned_positions {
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

pub(super) struct TensorList<'a> {
    pub model: &'a Description,
    layer: Option<usize>,
    /// See [`TensorId::item`].
    pub item: usize,
    tensors: Vec<TensorSpec>,
}

impl TensorList<'_> {
    fn add_layer(&mut self, index: usize) {
        let layer = self.model.layers[index];
        self.layer = Some(index);
        self.norm(Part::AttentionNorm);
        layer.mixer.list(self);
        self.norm(Part::MlpNorm);
        layer.feed_forward.list(self);
        if layer.has_result_norms {
            self.norm(Part::AttentionResultNorm);
            self.norm(Part::MlpResultNorm);
        }
        if layer.has_output_scale {
            self.weight(Part::OutputScale, &[1]);
        }
    }

    pub fn norm(&mut self, part: Part) {
        self.weight(part, &[self.model.hidden]);
        if self.model.norm.kind == NormKind::Layer {
            self.bias(part, self.model.hidden);
        }
    }

    pub fn projection(&mut self, part: Part, inputs: usize, outputs: usize, biased: bool) {
        match self.model.layout {
            Layout::Linear | Layout::Joined => self.weight(part, &[outputs, inputs]),
            Layout::Conv1d => self.weight(part, &[inputs, outputs]),
        }
        if biased {
            self.bias(part, outputs);
        }
    }

    pub fn weight(&mut self, part: Part, shape: &[usize]) {
        let id = TensorId::item(self.layer, part, self.item);
        self.tensors.push(TensorSpec { id, shape: shape.to_vec() });
    }

    fn bias(&mut self, part: Part, size: usize) {
        let id = TensorId { bias: true, ..TensorId::item(self.layer, part, self.item) };
        self.tensors.push(TensorSpec { id, shape: vec![size] });
    }
}
