//! The steps around attention over the cache: norms, RoPE, the cache write, and gates.

use crynux_protocol::description::{Norm, NormKind, QueryScaling};
use crynux_protocol::plan::CacheDType;
use tch::Tensor;

use super::super::attention::{AttentionShard, last_visible};
use super::super::backend::Kernels;
use super::super::fp8_cache::KeyBias;
use super::attention::Attention;
use super::element::{AlignedFloats, Element, elements, elements_mut, narrow, widen};
use super::fp8::Fp8;
use super::kernels::CpuKernels;
use super::math;
use super::pages::LayerCache;
use super::simd::Simd;
use crate::error::Result;

impl<S: Simd, E: Element> CpuKernels<'_, S, E> {
    pub(super) fn paged_attention(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let shard = &self.stage.attention(layer)?;
        if shard.heads.is_empty() {
            return Ok(self.stage.matrix(self.tokens(), width)?.f_zero_()?);
        }
        let (heads, settings) = (self.prepare_heads(layer, shard, elements(qkv)), shard.model);
        let cache = LayerCache::new(self.stage, layer, shard);
        let sinks = self.stage.layers[layer].mixer.sinks.as_ref().map(|it| self.widened(it));
        let chunk = self.input.spans.first().filter(|_| self.input.is_prefill);
        let chunk = chunk.filter(|_| settings.sees_whole_pictures);
        let last = chunk.and_then(|it| last_visible(&self.stage.model, it.job, &it.positions));
        let attention = Attention {
            heads: shard.heads.clone(),
            kv_heads: shard.kv_heads.clone(),
            heads_per_kv: settings.heads_per_kv(),
            head_dim: settings.head_dim,
            window: settings.window,
            scale: settings.scale as f32,
            sinks: sinks.as_deref().unwrap_or_default(),
            last_visible: last.as_deref(),
            queries: &heads,
            stride: heads.len() / self.tokens(),
        };
        let mut result = self.stage.matrix(self.tokens(), width)?;
        let (Self { simd, threads, input, .. }, attended) = (self, elements_mut::<E>(&mut result));
        match self.stage.paging.dtype {
            CacheDType::Model => {
                cache.write::<S, E>(*simd, input, &heads)?;
                attention.compute(*simd, threads, &cache.sequences::<E>(input), attended);
            }
            CacheDType::Fp8 => {
                cache.write_fp8(*simd, input, &heads, &self.key_offsets(layer, shard))?;
                attention.compute(*simd, threads, &cache.sequences::<Fp8>(input), attended);
            }
        }
        if settings.is_gated {
            self.gate(shard.queries(), &heads, elements_mut(&mut result));
        }
        Ok(result)
    }

    /// Each token's queries, keys, values and gates in float32, normalised and rotated.
    fn prepare_heads(&self, layer: usize, shard: &AttentionShard, qkv: &[E]) -> AlignedFloats {
        let (simd, norm, settings) = (self.simd, self.stage.model.norm, shard.model);
        let (queries, keys, head_dim) = (shard.queries(), shard.keys(), settings.head_dim);
        let scales = self.stage.layers[layer].mixer.head_norms.as_ref();
        let scales = scales.map(|scales| scales.each_ref().map(|scale| self.scale(scale)));
        let ones = settings.has_value_norm.then(|| vec![1.0; head_dim]);
        let cos_sin = settings.rope.map(|index| &self.cos_sin[index]);
        let cos_sin =
            cos_sin.map(|cos_sin| Vec::from_iter(cos_sin.chunks(cos_sin.len() / self.tokens())));
        let factors = settings.query_scaling.map(|scaling| {
            Vec::from_iter(self.input.positions().map(|it| query_factor(scaling, it)))
        });
        let projected = qkv.len() / self.tokens();
        // Where the values and gates start in `qkv`.
        let rest = if settings.values_share_projection { queries } else { queries + keys };
        let width = queries + keys + projected - rest;
        let mut heads = AlignedFloats::zeros(self.tokens() * width);
        self.threads.for_rows(&mut heads, width, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(width)) {
                        let own = &qkv[token * projected..][..projected];
                        let (rotated, values) = row.split_at_mut(queries + keys);
                        widen(simd, &own[..queries + keys], rotated);
                        widen(simd, &own[rest..], values);
                        for (index, head) in rotated.chunks_mut(head_dim).enumerate() {
                            if let Some(scales) = &scales {
                                let is_key = index >= shard.heads.len();
                                math::normalize(simd, norm, &scales[usize::from(is_key)], head);
                            }
                            if let Some(cos_sin) = &cos_sin {
                                math::apply_rope(cos_sin[token], head);
                            }
                        }
                        if let Some(factors) = &factors {
                            rotated[..queries].iter_mut().for_each(|it| *it *= factors[token]);
                        }
                        let Some(ones) = &ones else { continue };
                        for head in values[..keys].chunks_mut(head_dim) {
                            math::normalize(simd, Norm { kind: NormKind::Rms, ..norm }, ones, head);
                        }
                    }
                },
            );
        });
        heads
    }

    /// What [`KeyBias`] takes from each of the rank's key heads, or nothing.
    fn key_offsets(&self, layer: usize, shard: &AttentionShard) -> Vec<f32> {
        let Some(KeyBias { qkv, max_frequency }) = KeyBias::of(self.stage, layer) else {
            return Vec::new();
        };
        let mut offsets = vec![0.0; shard.keys()];
        let bias = &elements::<E>(qkv)[shard.queries()..][..offsets.len()];
        self.simd.vectorize(
            #[inline(always)]
            || widen(self.simd, bias, &mut offsets),
        );
        if let Some(rope) = self.stage.rope_table(shard) {
            let table = elements::<f32>(&rope.table);
            let frequencies = &table[..table.len() / 3];
            for head in offsets.chunks_mut(shard.model.head_dim) {
                for (offset, &frequency) in
                    head.iter_mut().zip(frequencies.iter().chain(frequencies))
                {
                    *offset *= if frequency <= max_frequency { rope.mscale as f32 } else { 0.0 };
                }
            }
        }
        offsets
    }

    /// The gates are the last columns of `heads`.
    fn gate(&self, columns: usize, heads: &[f32], attended: &mut [E]) {
        let simd = self.simd;
        let rows = attended.chunks_mut(attended.len() / self.tokens());
        let mut wide = AlignedFloats::zeros(columns);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, heads) in rows.zip(heads.chunks(heads.len() / self.tokens())) {
                    widen(simd, &row[..columns], &mut wide);
                    for (value, &gate) in wide.iter_mut().zip(&heads[heads.len() - columns..]) {
                        *value *= math::sigmoid(gate);
                    }
                    narrow(simd, &wide, &mut row[..columns]);
                }
            },
        );
    }
}

fn query_factor(QueryScaling { beta, period }: QueryScaling, position: usize) -> f32 {
    (1.0 + beta * ((position / period) as f64).ln_1p()) as f32
}
