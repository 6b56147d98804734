//! Bidirectional attention among the patches of a picture or of a window.

use crynux_protocol::description::{Rope, RopeScaling, TowerKind, Vision};
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::RopeFrequencies;

const THETA: f64 = 10_000.0;
/// Above this many patches, attention on the CPU can outlast a step's deadline.
const LONG_SEQUENCE: i64 = 4096;

pub struct Attention<'a> {
    vision: &'a Vision,
    layout: &'a PatchLayout,
    /// A tiled tower has no RoPE.
    rope: Option<VisionRope>,
}

/// `[patches, 1, head_dim]` in float32. Half of a head's pairs follow the row, and half the column.
struct VisionRope {
    cos: Tensor,
    sin: Tensor,
}

impl<'a> Attention<'a> {
    pub fn new(tower: &'a Tower, layout: &'a PatchLayout) -> Result<Self> {
        let rotates = !matches!(tower.vision.design, TowerKind::Tiled { .. });
        let rope = rotates.then(|| VisionRope::new(tower, layout)).transpose()?;
        Ok(Self { vision: &tower.vision, layout, rope })
    }

    /// Queries, keys, values and the result are `[patches, hidden]`.
    pub fn attend(&self, group: &Group, block: usize, qkv: &[Tensor]) -> Result<Tensor> {
        let Vision { heads, hidden, .. } = *self.vision;
        let (heads, width) = (heads as i64, self.vision.head_dim() as i64);
        let Some(rope) = &self.rope else {
            let shape = [self.layout.grids.len() as i64, -1, heads, width];
            let [query, key, value] = [0, 1, 2].map(|part| qkv[part].f_view(shape));
            return Ok(self.sdpa(&query?, &key?, &value?)?.f_reshape([-1, hidden as i64])?);
        };
        let lengths = match (&self.vision.design, &self.layout.windows) {
            (TowerKind::Windowed { global, .. }, Some(windows)) if !global.contains(&block) => {
                windows.lengths.clone()
            }
            _ => self.layout.lengths(),
        };
        let [query, key, value] = [0, 1, 2].map(|part| qkv[part].f_view([-1, heads, width]));
        let sequences = |heads: Tensor| heads.f_unsqueeze(0)?.f_split_with_sizes(&lengths, 1);
        let queries = sequences(rope.apply(&query?)?)?;
        let (keys, values) = (sequences(rope.apply(&key?)?)?, sequences(value?)?);
        // One call for all sequences of one length would be faster, and on a card may sum
        // otherwise.
        let results = queries.iter().zip(&keys).zip(&values);
        let results = results
            .map(|((query, key), value)| self.attend_in_sequence(group, [query, key, value]));
        let results = results.collect::<Result<Vec<_>>>()?;
        Ok(Tensor::f_cat(&results, 1)?.f_reshape([-1, hidden as i64])?)
    }

    /// The CPU's kernel treats each head by itself, so taking them in turn does not change the
    /// result.
    fn attend_in_sequence(&self, group: &Group, qkv: [&Tensor; 3]) -> Result<Tensor> {
        let (_, patches, heads, _) = qkv[0].size4()?;
        let some_heads = |first, count| {
            group.tick()?;
            let [query, key, value] = qkv.map(|part| part.f_narrow(2, first, count));
            self.sdpa(&query?, &key?, &value?)
        };
        if patches <= LONG_SEQUENCE || qkv[0].device().is_cuda() {
            return some_heads(0, heads);
        }
        let results = (0..heads).map(|head| some_heads(head, 1)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::f_cat(&results, 2)?)
    }

    /// All are `[batch, patches, heads, head_dim]`.
    fn sdpa(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let [query, key, value] = [query, key, value].map(|heads| heads.f_transpose(1, 2));
        let (attend, scale) = (Tensor::f_scaled_dot_product_attention, self.vision.attention_scale);
        let result = attend(&query?, &key?, &value?, None::<Tensor>, 0.0, false, scale, false)?;
        Ok(result.f_transpose(1, 2)?)
    }
}

impl VisionRope {
    fn new(tower: &Tower, layout: &PatchLayout) -> Result<Self> {
        let dimensions = tower.vision.head_dim() / 2;
        let rope = Rope { theta: THETA, scaling: RopeScaling::None, dimensions, axes: Vec::new() };
        let frequencies = RopeFrequencies::new(&rope, false, tower.device.torch())?;
        let coordinates = layout.grids.iter().flat_map(|&grid| layout.coordinates(grid));
        let coordinates = tower.device.upload(coordinates.flatten())?.f_view([-1, 2])?;
        let coordinates = tower.in_window_order(coordinates, layout)?.f_unsqueeze(2)?;
        let angles =
            coordinates.f_mul(&frequencies.inv_freq)?.f_view([-1, 1, dimensions as i64])?;
        let angles = Tensor::f_cat(&[&angles, &angles], -1)?;
        Ok(Self { cos: angles.f_cos()?, sin: angles.f_sin()? })
    }

    /// Unlike the decoder's, it works in float32 and rounds once.
    fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        let wide = heads.f_to_kind(Kind::Float)?;
        let halves = wide.f_chunk(2, -1)?;
        let mut rotated_half = Tensor::f_cat(&[&halves[1].f_neg()?, &halves[0]], -1)?;
        let rotated = wide.f_mul(&self.cos)?.f_add_(&rotated_half.f_mul_(&self.sin)?)?;
        Ok(rotated.f_to_kind(heads.kind())?)
    }
}
