//! What surrounds attention over a cache: projections, head norms, rotation and the gate.

use crynux_protocol::description::{self, Layout, Part};
use tch::Tensor;

use super::fused::NORMED_HEAD_DIM;
use super::kv_cache::Heads;
use super::layer::Parts;
use super::parallel::{Products, exactly};
use super::pass::{Attend, Input};
use super::rope::Rotation;
use crate::error::Result;
use crate::nn::{Affine, normalize};

pub struct Attention {
    pub settings: description::Layer,
    /// Which of the cache's layers is this one's.
    slot: usize,
    qkv: Qkv,
    /// For queries and for keys.
    head_norms: Option<[Affine; 2]>,
    output: Affine,
}

enum Qkv {
    Separate([Affine; 3]),
    Joined(Affine),
}

impl Attention {
    pub fn load(parts: &mut Parts, settings: description::Layer, slot: usize) -> Result<Self> {
        let [query, key, value] = [Part::Query, Part::Key, Part::Value];
        Ok(Self {
            settings,
            slot,
            qkv: match parts.model.layout {
                Layout::Linear => {
                    Qkv::Separate([parts.matrix(query)?, parts.matrix(key)?, parts.matrix(value)?])
                }
                Layout::Joined => Qkv::Joined(parts.joined(&[query, key, value])?),
                Layout::Conv1d => Qkv::Joined(parts.matrix(Part::QueryKeyValue)?),
            },
            head_norms: match parts.model.qk_norm {
                true => Some([parts.norm(Part::QueryNorm)?, parts.norm(Part::KeyNorm)?]),
                false => None,
            },
            output: parts.matrix(Part::AttentionOutput)?,
        })
    }

    pub fn run(
        &self,
        products: &Products,
        input: &Input,
        rotation: Option<&Rotation>,
        attend: Attend,
        normed: &Tensor,
    ) -> Result<Tensor> {
        let (rows, length) = input.tokens.size2()?;
        let head_dim = products.stage.model.head_dim as i64;
        let mut qkv = self.project(products, normed)?;
        let mut gate = None;
        if products.stage.model.gated_attention {
            let both = qkv[0].f_view([rows, length, -1, 2 * head_dim])?;
            let [queries, gates] = exactly(both.f_chunk(2, -1)?)?;
            (qkv[0], gate) = (queries, Some(gates.f_reshape([rows * length, -1])?));
        }
        for flat in &mut qkv {
            *flat = flat.f_view([rows, length, -1, head_dim])?;
        }
        let heads = self.heads(products, input, rotation, qkv)?;
        let attended = attend(heads)?.f_transpose(1, 2)?.f_contiguous()?;
        let mut attended = attended.f_view([rows * length, -1])?;
        if let Some(gate) = gate {
            attended = attended.f_mul(&gate.f_sigmoid()?)?;
        }
        products.summed(&attended, &self.output)
    }

    fn project(&self, products: &Products, normed: &Tensor) -> Result<[Tensor; 3]> {
        match &self.qkv {
            Qkv::Separate(matrices) => products.each(normed, matrices.each_ref()),
            Qkv::Joined(matrix) => {
                let (model, all) = (&products.stage.model, products.gathered(normed, matrix)?);
                let keys = (model.kv_heads * model.head_dim) as i64;
                exactly(all.f_split_with_sizes([all.size2()?.1 - 2 * keys, keys, keys], 1)?)
            }
        }
    }

    /// `qkv` are `[rows, positions, heads, head_dim]`.
    fn heads(
        &self,
        products: &Products,
        input: &Input,
        rotation: Option<&Rotation>,
        mut qkv: [Tensor; 3],
    ) -> Result<Heads> {
        let (model, Self { settings, slot, .. }) = (&products.stage.model, self);
        let heads = |query, unstored| Heads { settings: *settings, slot: *slot, query, unstored };
        let fused = products.stage.fused.as_ref().filter(|fused| fused.rotates).zip(rotation);
        let mut norms = self.head_norms.as_ref();
        if fused.is_none() || model.head_dim != NORMED_HEAD_DIM {
            for (heads, scale) in qkv.iter_mut().zip(norms.take().into_iter().flatten()) {
                *heads = normalize(heads, model.norm, scale)?;
            }
        }
        if let Some((fused, rotation)) = fused {
            let scales = norms.map(|norms| norms.each_ref().map(|norm| &norm.weight));
            fused.rotate_and_store(&qkv, scales, rotation, &input.place, *slot)?;
            return Ok(heads(qkv[0].f_transpose(1, 2)?, None));
        }
        let rotated = |heads: &Tensor| match rotation {
            Some(rotation) => rotation.apply(&heads.f_transpose(1, 2)?),
            None => Ok(heads.f_transpose(1, 2)?),
        };
        let unstored = Some([rotated(&qkv[1])?, qkv[2].f_transpose(1, 2)?]);
        Ok(heads(rotated(&qkv[0])?, unstored))
    }
}
