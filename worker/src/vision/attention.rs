//! Bidirectional attention among the patches of a picture or of a window.

use crynux_protocol::description::{TowerKind, Vision};
use tch::Tensor;

use super::Tower;
use super::layout::PatchLayout;
use super::rope::VisionRope;
use crate::collective::Group;
use crate::error::Result;

/// Above this many patches, attention on the CPU can outlast a step's deadline.
const MANY_PATCHES: i64 = 4096;

pub struct Attention<'a> {
    vision: &'a Vision,
    layout: &'a PatchLayout,
    rope: Option<VisionRope>,
    mask: Option<Tensor>,
}

impl<'a> Attention<'a> {
    pub fn new(tower: &'a Tower, layout: &'a PatchLayout) -> Result<Self> {
        let mask = match tower.vision.design {
            TowerKind::Gemma4(_) => tower.padding_mask(layout)?,
            // Even one that hides nothing selects another kernel.
            TowerKind::Pixtral(_) if tower.is_batched => Some(tower.picture_mask(layout)?),
            _ => None,
        };
        Ok(Self { vision: &tower.vision, layout, rope: VisionRope::new(tower, layout)?, mask })
    }

    /// Queries, keys, values and the result are `[patches, hidden]`.
    pub fn attend(&self, group: &Group, block: usize, qkv: &[Tensor]) -> Result<Tensor> {
        let Vision { heads, hidden, .. } = *self.vision;
        let (heads, width) = (heads as i64, self.vision.head_dim() as i64);
        let all = vec![qkv[0].size2()?.0];
        let (batch, lengths) = match (&self.vision.design, &self.layout.windows) {
            (TowerKind::Windowed { global, .. }, Some(windows)) if !global.contains(&block) => {
                (1, windows.lengths.clone())
            }
            (TowerKind::Windowed { .. } | TowerKind::Interpolated { .. }, _) => {
                (1, self.layout.lengths())
            }
            (TowerKind::Pixtral(_), _) => (1, all),
            _ => (self.layout.grids.len() as i64, all),
        };
        let sequences = |part: &Tensor, rope: &Option<VisionRope>| -> Result<Vec<Tensor>> {
            let mut part = part.f_view([-1, heads, width])?;
            if let Some(rope) = rope {
                part = rope.apply(&part)?;
            }
            Ok(part.f_split_with_sizes(&lengths, 0)?)
        };
        let (queries, keys) = (sequences(&qkv[0], &self.rope)?, sequences(&qkv[1], &self.rope)?);
        let values = sequences(&qkv[2], &None)?;
        // One call for all sequences of one length would be faster, and on a card may sum
        // otherwise.
        let results = queries.iter().zip(&keys).zip(&values).map(|((query, key), value)| {
            let [query, key, value] = [query, key, value].map(|it| it.f_unflatten(0, [batch, -1]));
            self.attend_in_batch(group, [&query?, &key?, &value?])
        });
        let results = results.collect::<Result<Vec<_>>>()?;
        Ok(Tensor::f_cat(&results, 1)?.f_reshape([-1, hidden as i64])?)
    }

    /// The CPU's kernel treats each head by itself, so taking them in turn does not change the
    /// result.
    fn attend_in_batch(&self, group: &Group, qkv: [&Tensor; 3]) -> Result<Tensor> {
        let (batch, patches, heads, _) = qkv[0].size4()?;
        let some_heads = |first, count| {
            group.tick()?;
            let [query, key, value] = qkv.map(|part| part.f_narrow(2, first, count));
            self.sdpa(&query?, &key?, &value?)
        };
        if batch * patches <= MANY_PATCHES || qkv[0].device().is_cuda() {
            return some_heads(0, heads);
        }
        let results = (0..heads).map(|head| some_heads(head, 1)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::f_cat(&results, 2)?)
    }

    /// All are `[batch, patches, heads, head_dim]`.
    fn sdpa(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let [query, key, value] = [query, key, value].map(|heads| heads.f_transpose(1, 2));
        let (attend, scale) = (Tensor::f_scaled_dot_product_attention, self.vision.attention_scale);
        let result = attend(&query?, &key?, &value?, self.mask.as_ref(), 0.0, false, scale, false)?;
        Ok(result.f_transpose(1, 2)?)
    }
}
