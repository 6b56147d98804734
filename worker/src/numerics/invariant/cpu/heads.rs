//! The steps around attention over the cache: norms, RoPE, the cache write, and gates.

use crynux_protocol::plan::CacheDType;
use tch::Tensor;

use super::super::backend::Kernels;
use super::super::fp8_cache::KeyBias;
use super::super::stage::Stage;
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
        let Stage { model, shard, .. } = self.stage;
        if shard.heads.is_empty() {
            return Ok(self.stage.matrix(self.tokens(), width)?.f_zero_()?);
        }
        let heads = self.prepare_heads(layer, elements(qkv));
        let cache = LayerCache::new(self.stage, layer);
        let settings = self.stage.settings(layer);
        let attention = Attention {
            heads: shard.heads.clone(),
            kv_heads: shard.kv_heads.clone(),
            heads_per_kv: model.heads_per_kv(),
            head_dim: model.head_dim,
            window: settings.window,
            scale: settings.attention_scale as f32,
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
                cache.write_fp8(*simd, input, &heads, &self.key_offsets(layer))?;
                attention.compute(*simd, threads, &cache.sequences::<Fp8>(input), attended);
            }
        }
        if model.gated_attention {
            self.gate(&heads, elements_mut(&mut result));
        }
        Ok(result)
    }

    /// All of `qkv` in float32, with the queries and keys normalised and rotated.
    fn prepare_heads(&self, layer: usize, qkv: &[E]) -> AlignedFloats {
        let Stage { model, shard, layers, .. } = self.stage;
        let (simd, norm, head_dim) = (self.simd, model.norm, model.head_dim);
        let (queries, keys) = (shard.heads.len(), shard.kv_heads.len());
        let scales = layers[layer].head_norms.as_ref();
        let scales = scales.map(|scales| scales.each_ref().map(|scale| self.scale(scale)));
        let cos_sin = self.cos_sin.get(self.stage.rope_table_index(layer));
        let cos_sin =
            cos_sin.map(|cos_sin| Vec::from_iter(cos_sin.chunks(cos_sin.len() / self.tokens())));
        let width = qkv.len() / self.tokens();
        let mut heads = AlignedFloats::zeros(qkv.len());
        self.threads.for_rows(&mut heads, width, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    widen(simd, &qkv[tokens.start * width..tokens.end * width], rows);
                    for (token, row) in tokens.zip(rows.chunks_mut(width)) {
                        for (index, head) in (0..queries + keys).zip(row.chunks_mut(head_dim)) {
                            if let Some(scales) = &scales {
                                math::normalize(
                                    simd,
                                    norm,
                                    &scales[usize::from(index >= queries)],
                                    head,
                                );
                            }
                            if let Some(cos_sin) = &cos_sin {
                                math::apply_rope(cos_sin[token], head);
                            }
                        }
                    }
                },
            );
        });
        heads
    }

    /// What [`KeyBias`] takes from each of the rank's key heads, or nothing.
    fn key_offsets(&self, layer: usize) -> Vec<f32> {
        let Some(KeyBias { qkv, max_frequency }) = KeyBias::of(self.stage, layer) else {
            return Vec::new();
        };
        let Stage { model, shard, rope_tables, .. } = self.stage;
        let mut offsets = vec![0.0; shard.kv_heads.len() * model.head_dim];
        let bias = &elements::<E>(qkv)[shard.heads.len() * model.head_dim..][..offsets.len()];
        self.simd.vectorize(
            #[inline(always)]
            || widen(self.simd, bias, &mut offsets),
        );
        if let Some(rope) = rope_tables.get(self.stage.rope_table_index(layer)) {
            let table = elements::<f32>(&rope.table);
            let frequencies = &table[..table.len() / 3];
            for head in offsets.chunks_mut(model.head_dim) {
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
    fn gate(&self, heads: &[f32], attended: &mut [E]) {
        let (simd, columns) = (self.simd, self.stage.shard.heads.len() * self.stage.model.head_dim);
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
