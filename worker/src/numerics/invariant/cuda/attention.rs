//! Launches the kernels of attention over the cache.

use crynux_protocol::draft::MAX_DRAFTS;
use crynux_protocol::plan::Pool;
use tch::{Kind, Tensor};

use super::abi::{HeadLayout, RopeArgs};
use super::attention_programs::{Attend, SPLITS};
use super::kernels::{CudaKernels, THREADS, WARPS};
use super::narrow::NARROW_TOKENS;
use crate::error::{Error, Result};
use crate::numerics::invariant::attention::AttentionShard;
use crate::numerics::invariant::fp8_cache::KeyBias;
use crate::sys::kernel::{Address, Argument};

/// What decode attention may assume of a pass's spans. No choice changes a result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SpanLayout {
    /// A few spans of one position each, so attention can apply RoPE itself.
    FewPositions,
    /// One span, as a task with drafts has. Its queries fill their tiles, so few blocks are needed.
    OneSpan,
    Any,
}

impl SpanLayout {
    pub fn of(spans: usize, positions: usize) -> Self {
        match spans {
            _ if spans == positions && positions <= NARROW_TOKENS => Self::FewPositions,
            1 if positions <= MAX_DRAFTS + 1 => Self::OneSpan,
            _ => Self::Any,
        }
    }
}

impl CudaKernels<'_> {
    pub(super) fn paged_attention(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let (stage, shard) = (self.stage, self.stage.attention(layer)?);
        let programs = self.programs.attention[layer].as_deref();
        let programs =
            programs.ok_or_else(|| Error::fault("the layer has no attention kernels"))?;
        let (model, count, kv_count) = (shard.model, shard.heads.len(), shard.kv_heads.len());
        let pool = stage.pool_of(layer);
        let heads = HeadLayout {
            sinks: Address::or_null(&stage.layers[layer].mixer.sinks),
            page_offset: stage.page_elements(pool, layer) as i32,
            count: count as i32,
            kv_count: kv_count as i32,
            group_offset: (shard.heads.start % model.heads_per_kv()) as i32,
            window: model.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            has_window_pages: (pool == Pool::WindowPages).into(),
            scale: model.scale as f32,
        };
        let (rope, attended) = (self.rope_args(layer, &shard), stage.matrix(self.tokens, width)?);
        let (batch, queries, result, width) =
            (self.batch(), Address::of(qkv), Address::of(&attended), width as i32);
        let rope_and_cache = || {
            let grid = [self.tokens, (count + 2 * kv_count).div_ceil(WARPS), 1];
            let arguments: &[&dyn Argument] = &[&batch, &heads, &rope, &queries];
            programs.rope_and_cache.launch(self.stream, grid, THREADS, arguments)
        };
        let whole: &[&dyn Argument] = &[&batch, &heads, &queries, &result, &width];
        match &programs.attend {
            Attend::Fallback(kernel) => {
                rope_and_cache()?;
                kernel.launch(self.stream, [self.tokens, count, 1], 32, whole)?
            }
            Attend::TensorCores { parts, prefill, .. } if self.prompt.is_some() => {
                rope_and_cache()?;
                let pages = self.tokens / crynux_protocol::step::PAGE_TOKENS;
                prefill.launch(self.stream, [count * parts, pages, 1], 128, whole)?;
            }
            Attend::TensorCores { parts, decode, decode_with_rope, merge, .. } => {
                let decode = match self.spans {
                    SpanLayout::FewPositions => decode_with_rope,
                    _ => rope_and_cache().map(|()| decode)?,
                };
                let tiles = |tokens: usize| (tokens * model.heads_per_kv()).div_ceil(16);
                let block_rows = match self.spans {
                    SpanLayout::OneSpan => tiles(self.tokens).div_ceil(tiles(1)),
                    _ => self.tokens,
                };
                let (splits, part_dim) =
                    (self.tokens * count * parts * SPLITS, model.head_dim / parts);
                let scratch = self.empty(Kind::Float, splits, part_dim + 2)?;
                let (partials, put) = (Address::of(&scratch), self.put(&attended));
                let grid = [kv_count * tiles(1) * parts, block_rows, SPLITS];
                let arguments: &[&dyn Argument] = &[&batch, &heads, &rope, &queries, &partials];
                decode.launch(self.stream, grid, 128, arguments)?;
                let (grid, threads) =
                    ([count * parts, self.tokens, 1], part_dim.next_multiple_of(32));
                let arguments: &[&dyn Argument] =
                    &[&batch, &heads, &partials, &queries, &result, &width, &put];
                // This applies any gates too.
                return merge.launch(self.stream, grid, threads, arguments).map(|()| attended);
            }
        }
        if let Some(kernel) = &programs.gate_heads {
            let grid = [self.tokens, (count * model.head_dim).div_ceil(THREADS), 1];
            kernel.launch(self.stream, grid, THREADS, &[&heads, &queries, &result, &width])?;
        }
        Ok(attended)
    }

    fn rope_args(&self, layer: usize, shard: &AttentionShard) -> RopeArgs {
        let norms = self.stage.layers[layer].mixer.head_norms.as_ref();
        let [query_scale, key_scale] =
            norms.map_or([Address::NULL; 2], |norms| norms.each_ref().map(Address::of));
        let rope = self.stage.rope_table(shard);
        let (frequencies, mscale) = rope
            .map_or((Address::NULL, 1.0), |rope| (Address::of(&rope.table), rope.mscale as f32));
        let (bias, max_frequency) = KeyBias::of(self.stage, layer)
            .map_or((Address::NULL, 0.0), |bias| (Address::of(bias.qkv), bias.max_frequency));
        let epsilon = self.stage.model.norm.epsilon as f32;
        RopeArgs { query_scale, key_scale, frequencies, bias, mscale, epsilon, max_frequency }
    }
}
