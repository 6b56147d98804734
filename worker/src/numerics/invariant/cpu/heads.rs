//! The steps around attention over the cache: norms, RoPE, the cache write, and gates.

use std::ops::Range;

use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::super::backend::Kernels;
use super::super::stage::Stage;
use super::attention::{Attention, PagedSequence, store};
use super::element::{AlignedFloats, Element, elements, elements_mut, narrow, widen};
use super::input::Span;
use super::kernels::CpuKernels;
use super::math;
use super::simd::Simd;
use crate::error::{Error, Result};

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
        self.store_keys_and_values(layer, &heads)?;
        let (pool, in_page) = (self.stage.pool_of(layer), self.in_page(layer));
        let sequences = self.input.spans.iter().map(|Span { positions, blocks, .. }| {
            let first = self.stage.paging.first_visible_page(pool, positions.start);
            let pages = blocks[pool].iter().enumerate().map(|(index, page)| match page {
                Some(page) if index >= first => &elements::<E>(page)[in_page.clone()],
                _ => &[],
            });
            PagedSequence { positions: positions.clone(), pages: pages.collect() }
        });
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
        let sequences: Vec<_> = sequences.collect();
        attention.compute(self.simd, self.threads, &sequences, elements_mut(&mut result));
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

    /// Where a layer lies in a page.
    fn in_page(&self, layer: usize) -> Range<usize> {
        let size = 2 * self.stage.shard.kv_heads.len() * PAGE_TOKENS * self.stage.model.head_dim;
        let slot = self.stage.slot(layer);
        slot * size..(slot + 1) * size
    }

    fn store_keys_and_values(&self, layer: usize, heads: &[f32]) -> Result<()> {
        let (simd, head_dim) = (self.simd, self.stage.model.head_dim);
        let (shard, in_page) = (&self.stage.shard, self.in_page(layer));
        let mut rows = heads.chunks(heads.len() / self.tokens());
        for Span { positions, blocks, .. } in self.input.spans {
            let pages = &blocks[self.stage.pool_of(layer)];
            for (position, row) in positions.clone().zip(&mut rows) {
                let page = pages.get(position / PAGE_TOKENS).and_then(Option::as_ref);
                let mut page =
                    page.ok_or_else(|| Error::fault("a position has no page"))?.shallow_clone();
                let page = &mut elements_mut::<E>(&mut page)[in_page.clone()];
                let new_kv =
                    &row[shard.heads.len() * head_dim..][..2 * shard.kv_heads.len() * head_dim];
                simd.vectorize(
                    #[inline(always)]
                    || store(simd, new_kv, head_dim, position, page),
                );
            }
        }
        Ok(())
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
