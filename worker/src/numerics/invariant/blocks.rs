//! The memory of the cache's blocks. The launcher says which row has which.

use std::rc::Rc;

use crynux_protocol::plan::{CacheDType, PerPool, Pool, SLAB_PAGES};
use crynux_protocol::span::{BlockCopy, BlockId, NewBlocks};
use tch::{Kind, Tensor};

use super::stage::Stage;
use crate::error::{Error, Result};
use crate::sys::host_memory::byte_size;

/// A page has `[2, kv_heads, PAGE_TOKENS, head_dim]` for each layer in turn, keys before values, and on
/// the CPU each head's keys are transposed. In FP8 a head has one more byte, and each backend orders a
/// layer's bytes in its own way. A state is `[layers, state_size]` in float32. What has not been
/// written is left from another task, and may not be finite.
pub type Block = Rc<Tensor>;

/// A row's blocks in one pool. An entry behind the row's sliding window is missing, or by now
/// another row's.
pub type BlockTable = Vec<Option<Block>>;

/// Memory is allocated when a block is first named, and kept until the generation ends.
#[derive(Default)]
pub struct BlockStore(PerPool<Vec<Block>>);

impl BlockStore {
    /// A stage has no blocks in a pool for which it has no layers.
    pub fn extend(&mut self, stage: &Stage, table: &mut BlockTable, new: &NewBlocks) -> Result<()> {
        if stage.layers_in(new.pool) == 0 {
            return Ok(());
        }
        table.resize(new.first, None);
        for &id in &new.blocks {
            table.push(Some(self.get(stage, new.pool, id)?));
        }
        Ok(())
    }

    pub fn copy(
        &mut self,
        stage: &Stage,
        BlockCopy { pool, from, to, .. }: BlockCopy,
    ) -> Result<()> {
        if stage.layers_in(pool) > 0 {
            let source = self.get(stage, pool, from)?;
            self.get(stage, pool, to)?.shallow_clone().f_copy_(&source)?;
        }
        Ok(())
    }

    fn get(&mut self, stage: &Stage, pool: Pool, id: BlockId) -> Result<Block> {
        let (blocks, capacity) = (&mut self.0[pool], stage.paging.blocks[pool]);
        if id as usize >= capacity {
            return Err(Error::fault(format!("block {id} is past the {capacity} of {pool:?}")));
        }
        while blocks.len() <= id as usize {
            let slab = new_slab(stage, pool, capacity - blocks.len())?;
            tracing::debug!("the cache grows by {} bytes", byte_size(&slab));
            blocks.extend(slab.f_unbind(0)?.into_iter().map(Rc::new));
        }
        Ok(blocks[id as usize].clone())
    }
}

/// At least one block, and no more than `most`.
fn new_slab(stage: &Stage, pool: Pool, most: usize) -> Result<Tensor> {
    let kind = match stage.paging.dtype {
        CacheDType::Model => stage.kind,
        CacheDType::Fp8 => Kind::Uint8,
    };
    let (shape, kind) = match stage.linear().filter(|_| pool == Pool::States) {
        Some(linear) => (vec![1, stage.layers_in(pool), linear.state_size()], Kind::Float),
        None => (vec![most.min(SLAB_PAGES), stage.page_elements(pool, stage.layers.len())], kind),
    };
    let shape = Vec::from_iter(shape.into_iter().map(|size| size as i64));
    stage.device.allocate_apart(&shape, kind)
}
