//! One layer's keys and values in the rows' pages.

use std::ops::Range;

use crynux_protocol::plan::{CacheDType, Pool};
use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::super::attention::AttentionShard;
use super::super::stage::Stage;
use super::attention::{PagedSequence, store};
use super::element::{Element, elements, elements_mut};
use super::fp8::{Fp8, divide_by_scale};
use super::input::{Input, Span};
use super::simd::Simd;
use crate::error::{Error, Result};
use crate::sys::host_memory::{bytes, bytes_mut};

pub struct LayerCache<'a> {
    stage: &'a Stage,
    shard: &'a AttentionShard,
    pool: Pool,
    /// Where the layer's keys and values lie in a page.
    elements: Range<usize>,
    /// In FP8, the exponents of their scales follow.
    exponents: Range<usize>,
}

impl<'a> LayerCache<'a> {
    pub fn new(stage: &'a Stage, layer: usize, shard: &'a AttentionShard) -> Self {
        let (pool, size) = (stage.pool_of(layer), shard.page_elements(CacheDType::Model));
        let start = stage.page_elements(pool, layer);
        let exponents = start + size..start + shard.page_elements(stage.paging.dtype);
        Self { stage, shard, pool, elements: start..start + size, exponents }
    }

    /// `heads` has each token's queries, keys and values.
    pub fn write<S: Simd, E: Element>(&self, simd: S, input: &Input, heads: &[f32]) -> Result<()> {
        self.for_each_token(input, heads, |new_kv, position, page| {
            simd.vectorize(
                #[inline(always)]
                || self.store::<S, E>(simd, new_kv, position, page),
            );
        })
    }

    /// The same in FP8. The keys lose `key_offsets`, if there are any.
    pub fn write_fp8<S: Simd>(
        &self,
        simd: S,
        input: &Input,
        heads: &[f32],
        key_offsets: &[f32],
    ) -> Result<()> {
        self.for_each_token(input, heads, |new_kv, position, page| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut new_kv = new_kv.to_vec();
                    for (key, offset) in new_kv.iter_mut().zip(key_offsets) {
                        *key -= offset;
                    }
                    let exponents = bytes_mut(page)[self.exponents.clone()].chunks_mut(PAGE_TOKENS);
                    for (head, exponents) in
                        new_kv.chunks_mut(self.shard.model.head_dim).zip(exponents)
                    {
                        exponents[position % PAGE_TOKENS] = divide_by_scale(head);
                    }
                    self.store::<S, Fp8>(simd, &new_kv, position, page);
                },
            );
        })
    }

    pub fn sequences<'b, E: Element>(&self, input: &Input<'b>) -> Vec<PagedSequence<'b, E>> {
        let sequence = |Span { positions, blocks, .. }: &Span<'b>| {
            let first = self.stage.paging.first_visible_page(self.pool, positions.start);
            let pages = blocks[self.pool].iter().enumerate();
            let pages = pages.map(|(index, page)| page.as_deref().filter(|_| index >= first));
            let own_elements = |page| &elements(page)[self.elements.clone()];
            let own_exponents = |page| &bytes(page)[self.exponents.clone()];
            PagedSequence {
                positions: positions.clone(),
                pages: pages.clone().map(|page| page.map_or(&[][..], own_elements)).collect(),
                exponents: (!self.exponents.is_empty())
                    .then(|| pages.map(|page| page.map_or(&[][..], own_exponents)).collect()),
            }
        };
        input.spans.iter().map(sequence).collect()
    }

    #[inline(always)]
    fn store<S: Simd, E: Element>(
        &self,
        simd: S,
        new_kv: &[f32],
        position: usize,
        page: &mut Tensor,
    ) {
        let page = &mut elements_mut::<E>(page)[self.elements.clone()];
        store(simd, new_kv, self.shard.model.head_dim, position, page);
    }

    /// Gives `write` each token's keys and values, its position and its page.
    fn for_each_token(
        &self,
        input: &Input,
        heads: &[f32],
        write: impl Fn(&[f32], usize, &mut Tensor),
    ) -> Result<()> {
        let mut rows = heads.chunks(heads.len() / input.tokens.len());
        for Span { positions, blocks, .. } in input.spans {
            for (position, row) in positions.clone().zip(&mut rows) {
                let page = blocks[self.pool].get(position / PAGE_TOKENS).and_then(Option::as_ref);
                let page = page.ok_or_else(|| Error::fault("a position has no page"))?;
                let new_kv = &row[self.shard.queries()..][..2 * self.shard.keys()];
                write(new_kv, position, &mut page.shallow_clone());
            }
        }
        Ok(())
    }
}
