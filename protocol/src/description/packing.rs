//! Which of a model's matrices stay packed on the device, and in what format.

use serde::{Deserialize, Serialize};

use super::format::{CHUNK_COLUMNS, Codes, Format, Offset, Scale};
use super::{DType, Description, Layout, Part, TensorId, TensorSpec};

/// Sorted by id. A layer's experts share an entry, whose `item` is 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Formats(Vec<(TensorId, Format)>);

/// The formats that a rank can make of 16-bit weights as it loads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Int8,
    Int4,
}

impl Formats {
    /// `None` for a tensor that is kept in the model's dtype.
    pub fn get(&self, id: TensorId) -> Option<Format> {
        let index = self.0.binary_search_by_key(&TensorId { item: 0, ..id }, |(id, _)| *id);
        index.ok().map(|index| self.0[index].1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (TensorId, Format)> {
        self.0.iter().copied()
    }
}

impl Quantize {
    /// `None` for the small matrices that steer linear attention's state.
    pub fn format(self, part: Part, depth: usize) -> Option<Format> {
        let widest_group = 1 << depth.trailing_zeros().min(7);
        let (int8, bf16) = (Codes::Integer { bits: 8 }, Scale::Float(DType::BFloat16));
        match (self, part) {
            (_, Part::Beta | Part::TimeStep | Part::BetaTimeStep) => None,
            // An error in the head goes straight into the logits.
            (Self::Int8, _) | (_, Part::Head) => {
                Some(Format::grouped(int8, widest_group, bf16, Offset::None))
            }
            (Self::Int4, _) => Some(Format::grouped(
                Codes::Integer { bits: 4 },
                32,
                Scale::Nested,
                Offset::Minimum,
            )),
        }
    }
}

impl Description {
    /// Keeps each matrix packed in the format that `stored` gives, where the kernels can take it.
    /// Any other quantised tensor is dequantised as it loads: a router, a vision tower, a matrix of
    /// an odd depth, or experts that do not all have one format.
    pub fn set_formats(&mut self, mut stored: impl FnMut(&TensorSpec) -> Option<Format>) {
        let tensors = self.tensors().into_iter().filter(|tensor| self.can_pack(tensor));
        let entry = |tensor: TensorSpec| (TensorId { item: 0, ..tensor.id }, stored(&tensor));
        let mut all = Vec::from_iter(tensors.map(entry));
        all.sort();
        all.dedup();
        let alike = all.chunk_by(|a, b| a.0 == b.0).filter_map(|formats| match formats {
            &[(id, format)] => Some((id, format?)),
            _ => None,
        });
        self.formats = Formats(alike.collect());
    }

    pub fn quantize(&mut self, quantize: Quantize) {
        let model = self.clone();
        self.set_formats(|tensor| {
            let is_head = model.tied_head && tensor.id.part == Part::Embedding;
            let part = if is_head { Part::Head } else { tensor.id.part };
            quantize.format(part, model.depth_of(tensor))
        });
    }

    /// Whether a tensor is described as `[inputs, outputs]`. Packed, it is `[outputs, inputs]`.
    pub fn is_transposed(&self, tensor: &TensorSpec) -> bool {
        self.layout == Layout::Conv1d && tensor.id.layer.is_some() && tensor.shape.len() == 2
    }

    /// How many inputs a matrix has.
    pub fn depth_of(&self, tensor: &TensorSpec) -> usize {
        if self.is_transposed(tensor) { tensor.shape[0] } else { tensor.columns() }
    }

    fn can_pack(&self, tensor: &TensorSpec) -> bool {
        let is_multiplied = match tensor.id.part {
            Part::Embedding | Part::Head | Part::InputProjection => true,
            part => part.is_projection() || part.is_of_expert(),
        };
        is_multiplied && !tensor.id.bias && self.depth_of(tensor).is_multiple_of(CHUNK_COLUMNS)
    }
}
