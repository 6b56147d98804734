//! Rows with blocks of their own, as the launcher would give them.

use std::ops::Range;
use std::rc::Rc;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{CacheDType, Paging, PerPool, Pool};
use crynux_protocol::span::NewBlocks;
use crynux_protocol::step::PAGE_TOKENS;

use crate::numerics::invariant::backend::{Draw, Row, RowSpan};
use crate::numerics::invariant::blocks::{BlockStore, BlockTable};
use crate::numerics::invariant::stage::Stage;

/// Its window is that of every test's sliding-window layers, or wider.
pub const PAGING: Paging = Paging {
    dtype: CacheDType::Model,
    blocks: PerPool([64; 3]),
    window: Some(70),
    chunk_tokens: 4096,
    prefix_cache: false,
};

/// Its pages start as NaN, so that reading what was never written shows.
pub fn new_row<State>(stage: &Stage, job: &Job, index: usize, state: State) -> Row<State> {
    let pages = job.cached_positions().div_ceil(PAGE_TOKENS);
    let blocks = PerPool::from_fn(|pool| {
        let (count, fill) = match pool {
            Pool::States => (1, 0.0),
            // That exponent makes the scale infinite.
            _ if stage.paging.dtype == CacheDType::Fp8 => (pages, 255.0),
            _ => (pages, f64::NAN),
        };
        let new = NewBlocks { row: index, pool, first: 0, blocks: (0..count as u32).collect() };
        let mut table = BlockTable::new();
        BlockStore::default().extend(stage, &mut table, &new).unwrap();
        table.iter().flatten().for_each(|block| drop(block.shallow_clone().fill_(fill)));
        table
    });
    Row { job: Rc::new(job.clone()), index, blocks, state }
}

pub fn span<State>(
    row: &mut Row<State>,
    positions: Range<usize>,
    input: Token,
) -> RowSpan<'_, State> {
    let (tokens, constraints) =
        (vec![input; positions.len()], vec![Default::default(); positions.len()]);
    RowSpan { row, positions, tokens, constraints, draw: Draw::Recorded, has_drafts: false }
}
