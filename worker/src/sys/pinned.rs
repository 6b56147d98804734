//! Pinned host memory of an exact size. libtorch's allocator rounds up to a power of two, and keeps
//! what is freed.

use std::ffi::c_void;

use cudarc::driver::{result, sys};

use super::kernel::Address;
use crate::error::Result;

/// Uninitialised memory that only the card reads and writes.
pub struct PinnedMemory(*mut c_void);

impl PinnedMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        let allocated =
            unsafe { sys::cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        allocated.result()?;
        Ok(Self(start))
    }

    /// With unified addressing, a card knows it by the host's address.
    pub fn address(&self) -> Address {
        Address(self.0 as u64)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let _ = result::ctx::synchronize();
        // SAFETY: the driver allocated it, and the card has been waited for.
        let _ = unsafe { sys::cuMemFreeHost(self.0) };
    }
}
