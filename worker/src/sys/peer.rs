//! The CUDA driver's direct copies between cards. Nothing is ever freed: the process is brief.

use cudarc::driver::{result, sys};

use crate::error::{Error, Result};

pub(super) fn can_access(device: sys::CUdevice, other: sys::CUdevice) -> Result<bool> {
    let mut can = 0;
    // SAFETY: the pointer is valid for the call, and the driver checks the devices.
    unsafe { sys::cuDeviceCanAccessPeer(&mut can, device, other) }.result()?;
    Ok(can != 0)
}

/// One of several cards that the process sees.
#[derive(Clone, Copy)]
pub struct Peer {
    device: sys::CUdevice,
    context: sys::CUcontext,
}

impl Peer {
    pub fn open(ordinal: i32) -> Result<Self> {
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::configuration("libcuda.so.1 is missing: install NVIDIA's driver"));
        }
        result::init()?;
        let device = result::device::get(ordinal)?;
        // SAFETY: the driver has just named this device.
        Ok(Self { device, context: unsafe { result::primary_ctx::retain(device) }? })
    }

    pub fn can_access(self, other: Self) -> Result<bool> {
        can_access(self.device, other.device)
    }

    /// Enables peer access in this direction only. Without it, the driver takes copies through the
    /// host.
    pub fn enable_access(self, other: Self) -> Result<()> {
        self.bind()?;
        // SAFETY: the context is retained for the life of the process, and the flags must be zero.
        Ok(unsafe { sys::cuCtxEnablePeerAccess(other.context, 0) }.result()?)
    }

    pub fn upload(self, values: &[u32]) -> Result<Buffer> {
        self.bind()?;
        // SAFETY: the allocation has the size of `values`, which fill it before anything reads it.
        let address = unsafe {
            let address = result::malloc_sync(size_of_val(values))?;
            result::memcpy_htod_sync(address, values)?;
            address
        };
        // A copy from pageable memory may return before it has arrived.
        self.synchronize()?;
        Ok(Buffer { card: self, address, length: values.len() })
    }

    fn bind(self) -> Result<()> {
        // SAFETY: the context is retained for the life of the process.
        Ok(unsafe { result::ctx::set_current(self.context) }?)
    }

    fn synchronize(self) -> Result<()> {
        self.bind()?;
        Ok(result::ctx::synchronize()?)
    }
}

pub struct Buffer {
    card: Peer,
    address: sys::CUdeviceptr,
    length: usize,
}

impl Buffer {
    /// Returns once the copy has ended.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        assert_eq!(self.length, target.length);
        let (from, to) = (self.card, target.card);
        let bytes = self.length * size_of::<u32>();
        from.bind()?;
        // SAFETY: both allocations are live, of this size, and in the contexts named.
        unsafe { sys::cuMemcpyPeer(target.address, to.context, self.address, from.context, bytes) }
            .result()?;
        from.synchronize()?;
        to.synchronize()
    }

    pub fn download(&self) -> Result<Vec<u32>> {
        let mut values = vec![0; self.length];
        self.card.bind()?;
        // SAFETY: the allocation is live and has the size of `values`.
        unsafe { result::memcpy_dtoh_sync(&mut values, self.address) }?;
        Ok(values)
    }
}
