//! The KV cache, taken a page at a time as rows grow.

use std::cell::RefCell;
use std::rc::Rc;

use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::stage::Stage;
use crate::error::Result;
use crate::sys::host_memory::byte_size;

/// Pages are cut from blocks of about this size, which the allocator does not round up.
const SLAB_BYTES: usize = 64 << 20;
const MAX_SLAB_PAGES: usize = 64;

/// `[paged layers, 2, kv_heads, PAGE_TOKENS, head_dim]`, keys before values, and on the CPU each
/// head's keys are transposed. What has not been written is left from another task, and may not be
/// finite. Dropping it gives it back to the pool.
pub struct Page {
    pub tensor: Tensor,
    free: Rc<RefCell<Vec<Tensor>>>,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.free.borrow_mut().push(self.tensor.shallow_clone());
    }
}

#[derive(Default)]
pub struct PagePool {
    free: Rc<RefCell<Vec<Tensor>>>,
}

impl PagePool {
    pub fn take(&self, stage: &Stage) -> Result<Rc<Page>> {
        let mut free = self.free.borrow_mut();
        loop {
            if let Some(tensor) = free.pop() {
                return Ok(Rc::new(Page { tensor, free: self.free.clone() }));
            }
            let shape = [
                stage.paged_layers(),
                2,
                stage.shard.kv_heads.len(),
                PAGE_TOKENS,
                stage.model.head_dim,
            ];
            let elements: usize = shape.iter().product();
            let pages =
                (SLAB_BYTES / (elements * stage.kind.elt_size_in_bytes())).clamp(1, MAX_SLAB_PAGES);
            let slab = stage.matrix(pages, elements)?;
            tracing::debug!("the cache grows by {} bytes", byte_size(&slab));
            for page in slab.f_unbind(0)?.into_iter().rev() {
                free.push(page.f_view(shape.map(|size| size as i64))?);
            }
        }
    }
}
