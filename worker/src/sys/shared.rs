//! Memory that the cards of several processes can reach: pinned host memory, and a card's own.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudarc::driver::{result, sys};
use memmap2::{MmapOptions, MmapRaw};

use super::kernel::Address;
use crate::error::{Error, Result};

/// Host memory that is written by more than this thread, and so read only as atomics.
pub struct HostMemory(MmapRaw);

impl HostMemory {
    pub fn zeroed(bytes: usize) -> Result<Arc<Self>> {
        Self::new(MmapOptions::new().len(bytes).map_anon().map(MmapRaw::from))
    }

    pub fn map(file: &File) -> Result<Arc<Self>> {
        Self::new(MmapRaw::map_raw(file))
    }

    fn new(mapping: io::Result<MmapRaw>) -> Result<Arc<Self>> {
        let failed = |error| Error::collective(format!("cannot map host memory: {error}"));
        Ok(Arc::new(Self(mapping.map_err(failed)?)))
    }

    pub fn word(&self, index: usize) -> &AtomicU32 {
        assert!((index + 1) * size_of::<u32>() <= self.0.len());
        // SAFETY: the word is aligned and in bounds, and any bits are valid for it.
        unsafe { &*self.0.as_ptr().cast::<AtomicU32>().add(index) }
    }
}

/// Host memory that the card can reach until this is dropped. Wait for the card before that.
pub struct Pinned {
    memory: Arc<HostMemory>,
    pub address: Address,
}

impl Pinned {
    pub fn new(memory: Arc<HostMemory>) -> Result<Self> {
        let (start, bytes) = (memory.0.as_mut_ptr().cast(), memory.0.len());
        // SAFETY: the mapping is kept for as long as it is registered.
        unsafe { sys::cuMemHostRegister_v2(start, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }
            .result()?;
        let mut pinned = Self { memory, address: Address::NULL };
        // SAFETY: the memory is registered, and the pointer is valid for the call.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut pinned.address.0, start, 0) }.result()?;
        Ok(pinned)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is registered.
        let _ = unsafe { sys::cuMemHostUnregister(self.memory.0.as_mut_ptr().cast()) };
    }
}

/// Names a card's memory to another process.
pub type Handle = [u8; 64];

/// Memory on the card that other processes can open. They must close it before it is dropped.
pub struct Exported {
    pub address: Address,
}

impl Exported {
    /// Returns once the zeros are there.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        // SAFETY: the memory is only ever reached through the card.
        let memory = Self { address: Address(unsafe { result::malloc_sync(bytes) }?) };
        // SAFETY: the allocation has that size.
        unsafe { result::memset_d8_sync(memory.address.0, 0, bytes) }?;
        result::ctx::synchronize()?;
        Ok(memory)
    }

    pub fn handle(&self) -> Result<Handle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the allocation is live, and the pointer is valid for the call.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address.0) }.result()?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        // SAFETY: the allocation is live, and nothing else frees it.
        let _ = unsafe { result::free_sync(self.address.0) };
    }
}

/// Another process's [`Exported`] memory. Wait for the card before it is dropped.
pub struct Imported {
    pub address: Address,
}

impl Imported {
    /// Fails if the memory is on a card to which this one has no peer access.
    pub fn open(handle: Handle) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: the pointer is valid for the call, and the driver checks the handle.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags as u32) }.result()?;
        Ok(Self { address: Address(address) })
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: the memory is open, and nothing else closes it.
        let _ = unsafe { sys::cuIpcCloseMemHandle(self.address.0) };
    }
}
