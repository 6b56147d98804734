//! Which rows and columns of each tensor a rank loads.

use std::ops::Range;

use super::{LayerShard, Numerics, RankPlan};
use crate::description::{DType, Description, Layout, Mixer, Part, TensorId, TensorSpec};

/// The block of a tensor that one rank holds. A vector is a matrix of one column. A rank's block of
/// a fused matmul may miss one of its parts, whose shard then has no rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub tensor: TensorSpec,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Shard {
    pub fn elements(&self) -> u64 {
        self.rows.len() as u64 * self.columns.len() as u64
    }

    /// What it takes on its device, if it is loaded alone.
    pub fn bytes(&self, model: &Description, dtype: DType) -> u64 {
        let depth = model.depth_of(&self.tensor);
        if let Some(settings) = model.bitsandbytes_of(&self.tensor) {
            let sections = settings.sections(self.elements() as usize / depth, depth);
            return sections.iter().sum::<usize>() as u64;
        }
        match model.formats.get(self.tensor.id) {
            Some(format) => format.bytes(self.elements() as usize / depth, depth),
            None => self.elements() * self.tensor.id.part.dtype(dtype).bytes() as u64,
        }
    }
}

impl RankPlan {
    /// Everything that the rank loads.
    pub fn shards(&self, model: &Description, numerics: Numerics) -> Vec<Shard> {
        let tensors = model.tensors_with(self.layers.clone()).into_iter();
        let held = tensors.filter(|tensor| self.holds(model, tensor.id));
        held.map(|tensor| self.shard(model, numerics, tensor)).collect()
    }

    fn holds(&self, model: &Description, id: TensorId) -> bool {
        match (id.layer, id.part) {
            (Some(_), _) => true,
            (None, Part::Embedding) => {
                self.embeds || (self.samples && model.tied_head) || self.has_prediction_head()
            }
            (None, Part::PositionEmbedding | Part::Vision) => self.embeds,
            (None, _) => self.samples,
        }
    }

    fn shard(&self, model: &Description, numerics: Numerics, tensor: TensorSpec) -> Shard {
        let (mut rows, mut columns) = (0..tensor.shape[0], 0..tensor.columns());
        let TensorId { layer, part, bias, .. } = tensor.id;
        let (outputs, inputs) = match model.layout {
            Layout::Conv1d if layer.is_some() && !bias => (&mut columns, &mut rows),
            _ => (&mut rows, &mut columns),
        };
        let own = match numerics {
            Numerics::Reference => self.gathered_outputs(model, tensor.id, outputs.len()),
            Numerics::Invariant => None,
        };
        match (own.or_else(|| self.outputs(model, numerics, tensor.id)), part) {
            (Some(own), _) => *outputs = own,
            (None, Part::ExpertDown) if !model.experts_in_tp_plan => {}
            // These are row-parallel, and each rank adds the whole bias after the all-reduce.
            (None, Part::AttentionOutput | Part::Down | Part::ExpertDown) if !bias => {
                *inputs = self.block.of(inputs.len());
            }
            // GPT-2's query, key and value matrix is no single block, so it is loaded whole.
            (None, _) => {}
        }
        Shard { tensor, rows, columns }
    }

    /// The outputs that follow from the rank's heads and ranges.
    fn outputs(
        &self,
        model: &Description,
        numerics: Numerics,
        id: TensorId,
    ) -> Option<Range<usize>> {
        let is_invariant = numerics == Numerics::Invariant;
        Some(match id.part {
            Part::Head => self.vocab.clone(),
            Part::InputProjection => self.hidden.clone(),
            Part::Embedding if model.tied_head && !is_invariant => self.vocab.clone(),
            Part::AttentionOutput | Part::LinearOutput | Part::Down | Part::ExpertDown => {
                is_invariant.then(|| self.hidden.clone())?
            }
            part => self.layer_shards[id.layer?].outputs(&model.layers[id.layer?].mixer, part)?,
        })
    }

    /// The rank's rows of a part with `size` outputs, where the part belongs to a gathered matmul.
    fn gathered_outputs(
        &self,
        model: &Description,
        id: TensorId,
        size: usize,
    ) -> Option<Range<usize>> {
        use Part::*;
        let [queries, keys, values] = model.layers[id.layer?].mixer.projection_sizes();
        let is_joined = model.layout == Layout::Joined;
        let (before, total) = match (id.part, is_joined) {
            (LinearQuery, _) | (Query, true) => (0, queries + keys + values),
            (LinearKey, _) | (Key, true) => (queries, queries + keys + values),
            (LinearValue, _) | (Value, true) => (queries + keys, queries + keys + values),
            (LinearGate | LinearInputs | Beta | TimeStep | BetaTimeStep | LinearOutput, _) => {
                (0, size)
            }
            (Gate, true) => (0, 2 * size),
            (Up, true) => (size, 2 * size),
            _ => return None,
        };
        let Range { start, end } = self.block.of(total);
        let within = |row: usize| row.saturating_sub(before).min(size);
        Some(within(start)..within(end))
    }
}

impl LayerShard {
    fn outputs(&self, mixer: &Mixer, part: Part) -> Option<Range<usize>> {
        use Part::*;
        let (own, rows_each) = match (mixer, part) {
            (_, Gate | Up) => (&self.intermediate, 1),
            (_, ExpertGate | ExpertUp) => (&self.expert_intermediate, 1),
            (_, Sinks | Beta | TimeStep | TimeStepBias | Decay) => (&self.heads, 1),
            (Mixer::Attention(it), Query) => (&self.heads, it.query_rows()),
            (Mixer::Attention(it), Key | Value) => (&self.kv_heads, it.head_dim),
            (Mixer::Linear(it), LinearQuery | LinearKey | QueryConv | KeyConv) => {
                (&self.kv_heads, it.key_dim)
            }
            (Mixer::Linear(it), LinearValue | ValueConv | LinearGate) => {
                (&self.heads, it.value_dim)
            }
            (Mixer::Linear(it), LinearInputs) => (&self.kv_heads, it.input_rows()),
            (Mixer::Linear(it), BetaTimeStep) => (&self.kv_heads, 2 * it.values_per_key()),
            _ => return None,
        };
        Some(own.start * rows_each..own.end * rows_each)
    }
}
