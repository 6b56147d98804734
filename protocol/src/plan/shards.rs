//! Which rows and columns of each tensor a rank loads.

use std::ops::Range;

use super::{Numerics, RankPlan};
use crate::description::{DType, Description, Layout, Part, TensorId, TensorSpec};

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
            None => self.elements() * dtype.bytes() as u64,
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
            Numerics::Reference => self.gathered_outputs(model, part, outputs.len()),
            Numerics::Invariant => None,
        };
        match (own.or_else(|| self.outputs(model, numerics, part)), part) {
            (Some(own), _) => *outputs = own,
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
    fn outputs(&self, model: &Description, numerics: Numerics, part: Part) -> Option<Range<usize>> {
        let of = |heads: &Range<usize>, width: usize| heads.start * width..heads.end * width;
        let linear = model.linear_attention;
        Some(match part {
            Part::Query => {
                of(&self.heads, model.head_dim * (1 + usize::from(model.gated_attention)))
            }
            Part::Key | Part::Value => of(&self.kv_heads, model.head_dim),
            Part::LinearQuery | Part::LinearKey | Part::QueryConv | Part::KeyConv => {
                of(&self.linear_key_heads, linear?.key_dim)
            }
            Part::LinearValue | Part::ValueConv | Part::LinearGate => {
                of(&self.linear_heads, linear?.value_dim)
            }
            Part::Beta | Part::TimeStep | Part::TimeStepBias | Part::Decay => {
                self.linear_heads.clone()
            }
            Part::Gate | Part::Up => self.intermediate.clone(),
            Part::ExpertGate | Part::ExpertUp => self.expert_intermediate.clone(),
            Part::Head => self.vocab.clone(),
            Part::InputProjection => self.hidden.clone(),
            Part::Embedding if model.tied_head && numerics == Numerics::Reference => {
                self.vocab.clone()
            }
            Part::AttentionOutput | Part::LinearOutput | Part::Down | Part::ExpertDown
                if numerics == Numerics::Invariant =>
            {
                self.hidden.clone()
            }
            _ => return None,
        })
    }

    /// The rank's rows of a part with `size` outputs, where the part belongs to a gathered matmul.
    fn gathered_outputs(
        &self,
        model: &Description,
        part: Part,
        size: usize,
    ) -> Option<Range<usize>> {
        let (queries, keys) = (model.heads * model.head_dim, model.kv_heads * model.head_dim);
        let (linear_keys, linear_values) = model.linear_attention.map_or((0, 0), |linear| {
            (linear.key_heads * linear.key_dim, linear.value_heads * linear.value_dim)
        });
        let (heads, channels) = (queries + 2 * keys, 2 * linear_keys + linear_values);
        let (before, total) = match part {
            Part::LinearQuery => (0, channels),
            Part::LinearKey => (linear_keys, channels),
            Part::LinearValue => (2 * linear_keys, channels),
            Part::LinearGate | Part::Beta | Part::TimeStep | Part::LinearOutput => (0, size),
            _ if model.layout != Layout::Joined => return None,
            Part::Query => (0, heads),
            Part::Key => (queries, heads),
            Part::Value => (queries + keys, heads),
            Part::Gate => (0, 2 * size),
            Part::Up => (size, 2 * size),
            _ => return None,
        };
        let Range { start, end } = self.block.of(total);
        let within = |row: usize| row.saturating_sub(before).min(size);
        Some(within(start)..within(end))
    }
}
