//! The attention layer: projections, head norms, RoPE and the gate.

use crynux_protocol::description::{self, Layout, Part, QueryScaling};
use tch::Tensor;

use super::fused::NORMED_HEAD_DIM;
use super::kv_cache::AttentionInput;
use super::layer::LayerLoader;
use super::parallel::{ParallelMatmul, into_array};
use super::pass::{Attend, Input};
use super::rope::CosSin;
use crate::error::Result;
use crate::nn::{Linear, WeightAndBias, normalize, unit_rms};

pub struct Attention {
    pub settings: description::Attention,
    /// Which of the cache's layers is this one's.
    slot: usize,
    qkv: QkvProjection,
    /// The norms of the queries and of the keys.
    head_norms: Option<[WeightAndBias; 2]>,
    sinks: Option<Tensor>,
    output: Linear,
}

enum QkvProjection {
    Separate([Linear; 3]),
    /// The queries, and the keys, which are the values too.
    Shared([Linear; 2]),
    Joined(Linear),
}

impl Attention {
    pub fn load(
        parts: &mut LayerLoader,
        settings: description::Attention,
        slot: usize,
    ) -> Result<Self> {
        let [query, key, value] = [Part::Query, Part::Key, Part::Value];
        Ok(Self {
            settings,
            slot,
            qkv: match parts.model.layout {
                Layout::Linear if settings.values_share_projection => {
                    QkvProjection::Shared([parts.linear(query)?, parts.linear(key)?])
                }
                Layout::Linear => QkvProjection::Separate([
                    parts.linear(query)?,
                    parts.linear(key)?,
                    parts.linear(value)?,
                ]),
                Layout::Joined => QkvProjection::Joined(parts.joined(&[query, key, value])?),
                Layout::Conv1d => QkvProjection::Joined(parts.linear(Part::QueryKeyValue)?),
            },
            head_norms: match settings.has_qk_norm {
                true => Some([parts.norm(Part::QueryNorm)?, parts.norm(Part::KeyNorm)?]),
                false => None,
            },
            sinks: parts.weight_if(settings.has_sinks, Part::Sinks)?,
            output: parts.linear(Part::AttentionOutput)?,
        })
    }

    pub fn run(
        &self,
        matmuls: &ParallelMatmul,
        input: &Input,
        cos_sin: Option<&CosSin>,
        attend: Attend,
        normed: &Tensor,
    ) -> Result<Tensor> {
        let (rows, length) = input.tokens.size2()?;
        let head_dim = self.settings.head_dim as i64;
        let mut qkv = self.project(matmuls, normed)?;
        let mut gate = None;
        if self.settings.is_gated {
            let both = qkv[0].f_view([rows, length, -1, 2 * head_dim])?;
            let [queries, gates] = into_array(both.f_chunk(2, -1)?)?;
            (qkv[0], gate) = (queries, Some(gates.f_reshape([rows * length, -1])?));
        }
        for flat in &mut qkv {
            *flat = flat.f_view([rows, length, -1, head_dim])?;
        }
        if self.settings.has_value_norm {
            qkv[2] =
                unit_rms(&qkv[2], matmuls.stage.model.norm.epsilon)?.f_to_kind(normed.kind())?;
        }
        let mut heads = self.heads(matmuls, input, cos_sin, qkv)?;
        if let Some(scaling) = self.settings.query_scaling {
            heads.query = scale_queries(&heads.query, &input.positions, scaling)?;
        }
        let attended = attend(heads)?.f_transpose(1, 2)?.f_contiguous()?;
        let mut attended = attended.f_view([rows * length, -1])?;
        if let Some(gate) = gate {
            attended = attended.f_mul(&gate.f_sigmoid()?)?;
        }
        matmuls.row_parallel(&attended, &self.output)
    }

    fn project(&self, matmuls: &ParallelMatmul, normed: &Tensor) -> Result<[Tensor; 3]> {
        match &self.qkv {
            QkvProjection::Separate(matrices) => matmuls.each(normed, matrices.each_ref()),
            QkvProjection::Shared(matrices) => {
                let [queries, keys] = matmuls.each(normed, matrices.each_ref())?;
                Ok([queries, keys.shallow_clone(), keys])
            }
            QkvProjection::Joined(matrix) => {
                let all = matmuls.column_parallel(normed, matrix)?;
                let keys = (self.settings.kv_heads * self.settings.head_dim) as i64;
                into_array(all.f_split_with_sizes([all.size2()?.1 - 2 * keys, keys, keys], 1)?)
            }
        }
    }

    /// `qkv` are `[rows, positions, heads, head_dim]`.
    fn heads(
        &self,
        matmuls: &ParallelMatmul,
        input: &Input,
        cos_sin: Option<&CosSin>,
        mut qkv: [Tensor; 3],
    ) -> Result<AttentionInput> {
        let (model, Self { settings, slot, .. }) = (&matmuls.stage.model, self);
        let sinks = self.sinks.as_ref().map(Tensor::shallow_clone);
        let heads = |query, unstored| AttentionInput {
            settings: *settings,
            slot: *slot,
            sinks,
            query,
            unstored,
        };
        let fused =
            matmuls.stage.fused.as_ref().filter(|fused| fused.head_dim.is_some()).zip(cos_sin);
        let mut norms = self.head_norms.as_ref();
        if fused.is_none() || settings.head_dim != NORMED_HEAD_DIM {
            for (heads, scale) in qkv.iter_mut().zip(norms.take().into_iter().flatten()) {
                *heads = normalize(heads, model.norm, scale)?;
            }
        }
        if let Some((fused, cos_sin)) = fused {
            let scales = norms.map(|norms| norms.each_ref().map(|norm| &norm.weight));
            fused.rotate_and_store(&qkv, scales, cos_sin, &input.cache_info, *slot)?;
            return Ok(heads(qkv[0].f_transpose(1, 2)?, None));
        }
        let rotated = |heads: &Tensor| match cos_sin {
            Some(cos_sin) => cos_sin.apply(&heads.f_transpose(1, 2)?),
            None => Ok(heads.f_transpose(1, 2)?),
        };
        let unstored = Some([rotated(&qkv[1])?, qkv[2].f_transpose(1, 2)?]);
        Ok(heads(rotated(&qkv[0])?, unstored))
    }
}

/// `queries` are `[rows, heads, positions, head_dim]`.
fn scale_queries(queries: &Tensor, positions: &Tensor, scaling: QueryScaling) -> Result<Tensor> {
    let periods = positions.f_div_scalar(scaling.period as i64)?.f_floor()?;
    let factors = periods.f_add_scalar(1)?.f_log()?.f_mul_scalar(scaling.beta)?.f_add_scalar(1)?;
    Ok(queries.f_mul(&factors.f_unsqueeze(1)?.f_to_kind(queries.kind())?)?)
}
