//! The CUDA driver: the card, streams and events.

use std::fmt::Write;

use crynux_protocol::message::LoadedLibrary;
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUevent_flags as EventFlags};
use tch::Tensor;

use super::host_memory::byte_size;
use super::kernel::Address;
use crate::error::{Error, Result};

/// libtorch's wheels are built for CUDA 13, which came with driver 580.
const MIN_CUDA_VERSION: i32 = 13_000;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let text = error.error_string().map(|text| text.to_string_lossy().into_owned());
        Self::from_torch(&format!("CUDA error: {} ({:?})", text.unwrap_or_default(), error.0))
    }
}

/// The process's own card, which is the first that it sees.
#[derive(Clone, Copy)]
pub struct Card {
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: a context may be bound to any number of threads, and this one is never released.
unsafe impl Send for Card {}
// SAFETY: as above.
unsafe impl Sync for Card {}

impl Card {
    /// Binds the card's primary context, which libtorch and NCCL use too, to this thread.
    pub fn open() -> Result<Self> {
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::configuration("libcuda.so.1 is missing: install NVIDIA's driver"));
        }
        result::init()?;
        let version = driver_version()?;
        if version < MIN_CUDA_VERSION {
            return Err(Error::configuration(format!(
                "the driver supports CUDA {}.{} and libtorch needs 13.0: install driver 580 or newer",
                version / 1000,
                version % 1000 / 10
            )));
        }
        let device = result::device::get(0)?;
        // By default a thread that waits for the card keeps a core busy.
        let sleeps = sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
        // SAFETY: the driver has just named this device.
        let context = unsafe {
            sys::cuDevicePrimaryCtxSetFlags_v2(device, sleeps).result()?;
            result::primary_ctx::retain(device)?
        };
        let card = Self { device, context };
        card.bind()?;
        Ok(card)
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for the life of the process.
        Ok(unsafe { result::ctx::set_current(self.context) }?)
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32> {
        // SAFETY: the driver has named this device.
        Ok(unsafe { result::device::get_attribute(self.device, attribute) }? as u32)
    }

    /// The card's compute capability, as in `sm_90`.
    pub fn architecture(&self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(major * 10 + self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn multiprocessors(&self) -> Result<u32> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// Whether CUDA offers direct access to any other card that the process sees.
    pub fn has_peer_access(&self) -> Result<bool> {
        for ordinal in 1..result::device::get_count()? {
            if super::peer::can_access(self.device, result::device::get(ordinal)?)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The card's UUID, as NVML spells it.
    pub fn uuid(&self) -> Result<String> {
        let mut text = String::from("GPU");
        for (index, byte) in result::device::get_uuid(self.device)?.bytes.into_iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            let _ = write!(text, "{dash}{:02x}", byte as u8);
        }
        Ok(text)
    }
}

fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

pub fn describe() -> Result<LoadedLibrary> {
    let code = driver_version()?;
    let version = format!("{}.{}", code / 1000, code % 1000 / 10);
    Ok(super::library::describe(LoadedLibrary::DRIVER, version, "libcuda.so"))
}

/// A stream that lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Stream(sys::CUstream);

impl Stream {
    /// # Safety
    /// `raw` must be a stream that is never destroyed.
    pub unsafe fn from_raw(raw: sys::CUstream) -> Self {
        Self(raw)
    }

    /// A new stream whose kernels get the first SM that comes free.
    pub fn urgent() -> Result<Self> {
        let (mut raw, flags) = (std::ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer is valid for the call, and the driver clamps the priority.
        unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags as u32, -100) }.result()?;
        Ok(Self(raw))
    }

    pub fn raw(self) -> sys::CUstream {
        self.0
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.0) }?)
    }

    /// Queues a copy of `values` into a contiguous tensor on the card, `skip` of them from its
    /// start.
    pub fn write<T: Copy>(self, tensor: &Tensor, skip: usize, values: &[T]) -> Result<()> {
        assert!((skip + values.len()) * size_of::<T>() <= byte_size(tensor));
        if values.is_empty() {
            return Ok(());
        }
        let target = tensor.data_ptr() as u64 + (skip * size_of::<T>()) as u64;
        // SAFETY: the target is in bounds, and the driver has taken pageable values when it
        // returns.
        Ok(unsafe { result::memcpy_htod_async(target, values, self.0) }?)
    }

    /// [`Self::copy_rows`] for one run.
    pub fn copy(self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.copy_rows((to, bytes), (from, bytes), [1, bytes])
    }

    /// Queues a copy of `rows` runs of `bytes` for a copy engine. Each side is an address that the
    /// card can reach, with the distance between its rows. A wrong one is a fault on the card.
    pub fn copy_rows(
        self,
        (to, to_pitch): (Address, usize),
        (from, from_pitch): (Address, usize),
        [rows, bytes]: [usize; 2],
    ) -> Result<()> {
        let (to, from) = (i64::from(to) as u64, i64::from(from) as u64);
        if rows == 1 || [to_pitch, from_pitch] == [bytes; 2] {
            // SAFETY: the stream is live, and the driver checks both ranges.
            return Ok(unsafe { sys::cuMemcpyAsync(to, from, rows * bytes, self.0) }.result()?);
        }
        let any = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: any,
            srcHost: std::ptr::null(),
            srcDevice: from,
            srcArray: std::ptr::null_mut(),
            srcPitch: from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: any,
            dstHost: std::ptr::null_mut(),
            dstDevice: to,
            dstArray: std::ptr::null_mut(),
            dstPitch: to_pitch,
            WidthInBytes: bytes,
            Height: rows,
        };
        // SAFETY: as above.
        Ok(unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.0) }.result()?)
    }

    /// Makes what is queued here from now on wait for what is queued on `other` so far.
    pub fn wait_for(self, other: Self) -> Result<()> {
        self.wait_until(&other.event()?)
    }

    pub fn wait_until(self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the stream and the event are live.
        Ok(unsafe { result::stream::wait_event(self.0, event.0, flags) }?)
    }

    /// Records an event at the end of the work that is queued so far. A thread that waits for it
    /// sleeps.
    pub fn event(self) -> Result<Event> {
        let flags =
            EventFlags::CU_EVENT_DISABLE_TIMING as u32 | EventFlags::CU_EVENT_BLOCKING_SYNC as u32;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { sys::cuEventCreate(&mut raw, flags) }.result()?;
        let event = Event(raw);
        // SAFETY: the event and the stream are live.
        unsafe { result::event::record(event.0, self.0) }?;
        Ok(event)
    }
}

/// A point in a stream that another thread can wait for.
pub struct Event(sys::CUevent);

// SAFETY: the driver's event functions may be called from any thread.
unsafe impl Send for Event {}

impl Event {
    /// After a failure it is not, and [`Self::wait`] returns the error.
    pub fn is_pending(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { sys::cuEventQuery(self.0) == sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { result::event::synchronize(self.0) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and nothing else holds it.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}
