//! Where a tensor lies in a stored one, which may be larger.

use crynux_protocol::description::{Description, Layout, Part, TensorSpec};

/// One way in which a tensor may be stored.
pub struct TensorSource {
    pub name: String,
    /// The shape of the stored tensor, unless that is [transposed](Self::is_transposed).
    pub shape: Vec<usize>,
    /// Our tensor's index on the first axis, if that counts experts.
    pub expert: Option<usize>,
    /// Where our tensor starts on the next axis.
    pub first_row: usize,
    /// 2 if its rows alternate with another tensor's.
    pub row_step: usize,
    /// Whether it is one of gpt-oss's stacks, which have gates and `up` in turn, and inputs first.
    pub is_interleaved: bool,
}

impl TensorSource {
    pub(super) fn whole(name: String, tensor: &TensorSpec) -> Self {
        let shape = tensor.shape.clone();
        Self { name, shape, expert: None, first_row: 0, row_step: 1, is_interleaved: false }
    }

    pub(super) fn renamed(&self, name: String) -> Self {
        Self { name, shape: self.shape.clone(), ..*self }
    }

    /// Whether a stack with one element for each weight has inputs before outputs. Qwen3-VL's may
    /// be either way round, and as in transformers, square ones then count as not transposed.
    pub fn is_transposed(&self, stored: &[usize]) -> bool {
        match (self.expert, &self.shape[..]) {
            (Some(_), &[experts, outputs, inputs]) => {
                self.is_interleaved || outputs != inputs && stored == [experts, inputs, outputs]
            }
            _ => false,
        }
    }
}

/// The tensor as some rows of a fused one, such as `qkv_proj`.
pub(super) fn fused(model: &Description, tensor: &TensorSpec) -> Option<TensorSource> {
    use Part::*;
    let (part, rows, columns) = (tensor.id.part, tensor.shape[0], tensor.columns());
    if part.is_of_expert() {
        return stacked(model, tensor);
    }
    let layer = &model.layers[tensor.id.layer.filter(|_| !tensor.id.bias)?];
    let projections = layer.mixer.projection_sizes();
    let is_joined = model.layout == Layout::Joined;
    let (name, parts, sizes): (_, &[_], &[_]) = match part {
        Query | Key | Value if is_joined => {
            ("self_attn.qkv_proj.weight", &[Query, Key, Value], &projections)
        }
        Gate | Up if is_joined => ("mlp.gate_up_proj.weight", &[Gate, Up], &[rows, rows]),
        LinearQuery | LinearKey | LinearValue => {
            ("linear_attn.in_proj_qkv.weight", &[LinearQuery, LinearKey, LinearValue], &projections)
        }
        QueryConv | KeyConv | ValueConv => {
            ("linear_attn.conv1d.weight", &[QueryConv, KeyConv, ValueConv], &projections)
        }
        _ => return None,
    };
    let total = sizes.iter().sum();
    let first_row = sizes[..parts.iter().position(|&other| other == part)?].iter().sum();
    let shape = match part {
        QueryConv | KeyConv | ValueConv => vec![total, 1, columns],
        _ => vec![total, columns],
    };
    Some(TensorSource { shape, first_row, ..TensorSource::whole(name.into(), tensor) })
}

/// An expert's matrix or bias, in the tensor that has those of all the layer's experts.
fn stacked(model: &Description, tensor: &TensorSpec) -> Option<TensorSource> {
    let (id, rows) = (tensor.id, tensor.shape[0]);
    let experts = model.layers[id.layer?].experts()?;
    let is_interleaved = experts.is_interleaved;
    let (name, total) = match id.part {
        Part::ExpertDown => ("down_proj", rows),
        _ => ("gate_up_proj", 2 * rows),
    };
    let (first_row, row_step) = match (id.part, is_interleaved) {
        (Part::ExpertGate, true) => (0, 2),
        (Part::ExpertUp, true) => (1, 2),
        (Part::ExpertUp, false) => (rows, 1),
        _ => (0, 1),
    };
    Some(TensorSource {
        name: format!("mlp.experts.{name}{}", if id.bias { "_bias" } else { "" }),
        shape: [&[experts.count, total], &tensor.shape[1..]].concat(),
        expert: Some(id.item),
        first_row,
        row_step,
        is_interleaved,
    })
}
