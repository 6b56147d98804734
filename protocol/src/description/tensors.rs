//! The tensors that a description implies, named by their role and not by any checkpoint.

use serde::{Deserialize, Serialize};

use super::{Description, Layout, NormKind, Positions};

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
    MlpNorm,
    Gate,
    Up,
    Down,
    FinalNorm,
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TensorId {
    /// `None` for the tensors before and after the layers.
    pub layer: Option<usize>,
    pub part: Part,
    pub bias: bool,
}

impl TensorId {
    pub fn weight(layer: Option<usize>, part: Part) -> Self {
        Self { layer, part, bias: false }
    }

    pub fn bias(layer: Option<usize>, part: Part) -> Self {
        Self { layer, part, bias: true }
    }
}

/// A tensor and its shape in a checkpoint: one dimension or two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub id: TensorId,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }
}

impl Description {
    /// Every tensor of the model, in the order of a forward pass. A tied head is not listed.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        let mut list = TensorList { model: self, layer: None, tensors: Vec::new() };
        list.weight(Part::Embedding, &[self.vocab, self.hidden]);
        if self.positions == Positions::Learned {
            list.weight(Part::PositionEmbedding, &[self.max_positions, self.hidden]);
        }
        for layer in 0..self.layers.len() {
            list.layer = Some(layer);
            list.attention();
            list.mlp();
        }
        list.layer = None;
        list.norm(Part::FinalNorm);
        if !self.tied_head {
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
    fn attention(&mut self) {
        let model = self.model;
        let queries = model.heads * model.head_dim;
        let keys = model.kv_heads * model.head_dim;
        self.norm(Part::AttentionNorm);
        let projections: &[_] = match model.layout {
            Layout::Linear => &[(Part::Query, queries), (Part::Key, keys), (Part::Value, keys)],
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
        self.norm(Part::MlpNorm);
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
            Layout::Linear => self.weight(part, &[outputs, inputs]),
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
