//! NCCL, on cudarc's types and the library that libtorch has loaded.
//!
//! cudarc's own `Comm` cannot be aborted from a second thread, which is how a rank survives its
//! peer. NCCL allows an abort only while no thread is inside it, so the communicator is
//! non-blocking: each call returns at once, under a lock, and is then polled until it has ended.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use crynux_protocol::message::LoadedLibrary;
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use tch::{Kind, Tensor};

use super::cuda::Stream;
use super::host_memory::byte_size;
use super::library::{Library, loaded_path, once};
use crate::error::{Error, Result};

/// Queueing a collective takes far less than this. A call that takes longer waits for a peer, and
/// is polled at this interval.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;

type Status = c_int;
type Buffer = *mut c_void;
type DataType = ncclDataType_t;
type Sum = unsafe extern "C" fn(
    Buffer,
    Buffer,
    usize,
    DataType,
    ncclRedOp_t,
    ncclComm_t,
    CUstream,
) -> Status;
type Transfer =
    unsafe extern "C" fn(Buffer, usize, DataType, c_int, ncclComm_t, CUstream) -> Status;

struct Api {
    version: unsafe extern "C" fn(&mut c_int) -> Status,
    unique_id: unsafe extern "C" fn(&mut ncclUniqueId) -> Status,
    init_rank:
        unsafe extern "C" fn(&mut ncclComm_t, c_int, ncclUniqueId, c_int, &ncclConfig_t) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    async_error: unsafe extern "C" fn(ncclComm_t, &mut Status) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    all_reduce: Sum,
    reduce_scatter: Sum,
    reduce: unsafe extern "C" fn(
        Buffer,
        Buffer,
        usize,
        DataType,
        ncclRedOp_t,
        c_int,
        ncclComm_t,
        CUstream,
    ) -> Status,
    broadcast: unsafe extern "C" fn(
        Buffer,
        Buffer,
        usize,
        DataType,
        c_int,
        ncclComm_t,
        CUstream,
    ) -> Status,
    all_gather:
        unsafe extern "C" fn(Buffer, Buffer, usize, DataType, ncclComm_t, CUstream) -> Status,
    send: Transfer,
    receive: Transfer,
}

impl Api {
    fn get() -> Result<&'static Self> {
        once!(Api, { Self::load() })
    }

    fn load() -> Result<Self> {
        let path = loaded_path("libnccl.so");
        let path = path.ok_or_else(|| Error::configuration("this libtorch has no NCCL"))?;
        let library = Library::open(&path)?;
        // SAFETY: each field has the signature that `nccl.h` gives the function.
        unsafe {
            Ok(Self {
                version: library.function(c"ncclGetVersion")?,
                unique_id: library.function(c"ncclGetUniqueId")?,
                init_rank: library.function(c"ncclCommInitRankConfig")?,
                abort: library.function(c"ncclCommAbort")?,
                async_error: library.function(c"ncclCommGetAsyncError")?,
                error_string: library.function(c"ncclGetErrorString")?,
                last_error: library.function(c"ncclGetLastError")?,
                group_start: library.function(c"ncclGroupStart")?,
                group_end: library.function(c"ncclGroupEnd")?,
                all_reduce: library.function(c"ncclAllReduce")?,
                reduce_scatter: library.function(c"ncclReduceScatter")?,
                reduce: library.function(c"ncclReduce")?,
                broadcast: library.function(c"ncclBroadcast")?,
                all_gather: library.function(c"ncclAllGather")?,
                send: library.function(c"ncclSend")?,
                receive: library.function(c"ncclRecv")?,
            })
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both return static C strings, and the second ignores its argument.
        let [name, warning] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let name = name.split(" (run with").next().unwrap_or_default();
        Err(Error::collective(format!("NCCL: {name}: {}", warning.trim())))
    }
}

pub fn describe() -> Result<LoadedLibrary> {
    let (api, mut code) = (Api::get()?, 0);
    // SAFETY: the reference is valid for the call.
    api.check(unsafe { (api.version)(&mut code) })?;
    let version = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
    Ok(super::library::describe("NCCL", version, "libnccl.so"))
}

/// Starts a listener in this process, which must live until every rank has joined.
pub fn unique_id() -> Result<Vec<u8>> {
    let (api, mut id) = (Api::get()?, ncclUniqueId { internal: [0; 128] });
    // SAFETY: the reference is valid for the call.
    api.check(unsafe { (api.unique_id)(&mut id) })?;
    Ok(id.internal.map(|byte| byte as u8).to_vec())
}

/// `NCCL_CONFIG_INITIALIZER` of NCCL 2.28, which later versions accept, with `blocking` off.
fn non_blocking() -> ncclConfig_t {
    const UNDEFINED: c_int = c_int::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: 22_800,
        blocking: 0,
        cgaClusterSize: UNDEFINED,
        minCTAs: UNDEFINED,
        maxCTAs: UNDEFINED,
        netName: null(),
        splitShare: UNDEFINED,
        trafficClass: UNDEFINED,
        commName: null(),
        collnetEnable: UNDEFINED,
        CTAPolicy: UNDEFINED,
        shrinkShare: UNDEFINED,
        nvlsCTAs: UNDEFINED,
        nChannelsPerNetPeer: UNDEFINED,
        nvlinkCentricSched: UNDEFINED,
    }
}

pub struct Communicator {
    api: &'static Api,
    /// `None` once it has been aborted.
    raw: Mutex<Option<ncclComm_t>>,
    world_size: usize,
    aborted: Once,
}

// SAFETY: NCCL may be called from any thread, one at a time, which the lock ensures.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Starts to meet the other ranks. [`Self::wait`] returns once all have come.
    pub fn start(id: &[u8], rank: usize, world_size: usize) -> Result<Self> {
        let id: [u8; 128] = id.try_into().map_err(|_| Error::fault("a malformed NCCL id"))?;
        let id = ncclUniqueId { internal: id.map(|byte| byte as c_char) };
        let (api, mut raw, config) = (Api::get()?, null_mut(), non_blocking());
        // SAFETY: the references are valid for the call, and NCCL copies the configuration.
        let status =
            unsafe { (api.init_rank)(&mut raw, world_size as c_int, id, rank as c_int, &config) };
        // With a communicator, the error is also what `wait` returns, and the abort frees it.
        if raw.is_null() {
            api.check(status)?;
        }
        Ok(Self { api, raw: Mutex::new(Some(raw)), world_size, aborted: Once::new() })
    }

    /// Waits until the last call has ended, or the communicator is aborted.
    pub fn wait(&self) -> Result<()> {
        let started = Instant::now();
        while self.status()? == IN_PROGRESS {
            match started.elapsed() < POLL_INTERVAL {
                true => std::thread::yield_now(),
                false => std::thread::sleep(POLL_INTERVAL),
            }
        }
        Ok(())
    }

    pub fn all_reduce(&self, tensor: &mut Tensor, stream: Stream) -> Result<()> {
        let (data, count, kind) = (buffer(tensor)?, tensor.numel(), data_type(tensor)?);
        // SAFETY: the buffer holds `count` elements, and libtorch reuses it in stream order.
        self.call(|raw| unsafe {
            (self.api.all_reduce)(data, data, count, kind, SUM, raw, stream.raw())
        })
    }

    pub fn reduce(&self, tensor: &mut Tensor, root: usize, stream: Stream) -> Result<()> {
        let (data, count, kind) = (buffer(tensor)?, tensor.numel(), data_type(tensor)?);
        // SAFETY: the buffer holds `count` elements, and libtorch reuses it in stream order.
        self.call(|raw| unsafe {
            (self.api.reduce)(data, data, count, kind, SUM, root as c_int, raw, stream.raw())
        })
    }

    pub fn broadcast(&self, tensor: &mut Tensor, root: usize, stream: Stream) -> Result<()> {
        let (data, bytes, root) = (buffer(tensor)?, byte_size(tensor), root as c_int);
        // SAFETY: the buffer holds `bytes`, and libtorch reuses it in stream order.
        self.call(|raw| unsafe {
            (self.api.broadcast)(data, data, bytes, DataType::ncclUint8, root, raw, stream.raw())
        })
    }

    pub fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor, stream: Stream) -> Result<()> {
        let (from, to, count, kind) =
            (buffer(whole)?, buffer(part)?, part.numel(), data_type(part)?);
        assert_eq!(byte_size(whole), byte_size(part) * self.world_size);
        // SAFETY: the sizes were just checked, and libtorch reuses the buffers in stream order.
        self.call(|raw| unsafe {
            (self.api.reduce_scatter)(from, to, count, kind, SUM, raw, stream.raw())
        })
    }

    pub fn all_gather(&self, part: &Tensor, whole: &mut Tensor, stream: Stream) -> Result<()> {
        let (from, to, bytes) = (buffer(part)?, buffer(whole)?, byte_size(part));
        assert_eq!(byte_size(whole), bytes * self.world_size);
        // SAFETY: the sizes were just checked, and libtorch reuses the buffers in stream order.
        self.call(|raw| unsafe {
            (self.api.all_gather)(from, to, bytes, DataType::ncclUint8, raw, stream.raw())
        })
    }

    /// Starts sends and receives, each with its peer, as one call, so that none waits for another.
    pub fn transfer(
        &self,
        sends: &[(&Tensor, usize)],
        receives: &[(&Tensor, usize)],
        stream: Stream,
    ) -> Result<()> {
        let mut calls = Vec::new();
        for (function, messages) in [(self.api.send, sends), (self.api.receive, receives)] {
            for &(tensor, peer) in messages {
                calls.push((function, buffer(tensor)?, byte_size(tensor), peer as c_int));
            }
        }
        // SAFETY: each buffer holds its bytes, and libtorch reuses it in stream order. The group is
        // always ended, and its end returns the error of any call in it.
        self.call(|raw| unsafe {
            (self.api.group_start)();
            for (function, data, bytes, peer) in calls {
                function(data, bytes, DataType::ncclUint8, peer, raw, stream.raw());
            }
            (self.api.group_end)()
        })
    }

    /// Fails if a collective went wrong after it was queued.
    pub fn check_health(&self) -> Result<()> {
        self.status().map(drop)
    }

    /// Frees every collective that waits for a peer, and the communicator. It returns, on every
    /// thread that calls it, only once the graphs that captured the communicator are destroyed.
    pub fn abort(&self) {
        self.aborted.call_once(|| {
            let raw = self.raw.lock().unwrap_or_else(PoisonError::into_inner).take();
            // SAFETY: no call is under way, and none can start.
            let status = raw.map_or(SUCCESS, |raw| unsafe { (self.api.abort)(raw) });
            if let Err(error) = self.api.check(status) {
                tracing::debug!("aborting the communicator: {error}");
            }
        });
    }

    fn status(&self) -> Result<Status> {
        let mut status = SUCCESS;
        // SAFETY: the reference is valid for the call.
        self.enter(|raw| unsafe { (self.api.async_error)(raw, &mut status) })?;
        self.api.check(status).map(|()| status)
    }

    /// Returns once the work is in its stream, so that what is queued next comes after it.
    fn call(&self, function: impl FnOnce(ncclComm_t) -> Status) -> Result<()> {
        self.enter(function)?;
        self.wait()
    }

    fn enter(&self, function: impl FnOnce(ncclComm_t) -> Status) -> Result<()> {
        let raw = self.raw.lock().unwrap_or_else(PoisonError::into_inner);
        let status = raw.map(function);
        self.api.check(status.ok_or_else(|| Error::collective("the communicator was aborted"))?)
    }
}

fn data_type(tensor: &Tensor) -> Result<DataType> {
    match tensor.f_kind()? {
        Kind::Float => Ok(DataType::ncclFloat32),
        Kind::Half => Ok(DataType::ncclFloat16),
        Kind::BFloat16 => Ok(DataType::ncclBfloat16),
        other => Err(Error::fault(format!("cannot sum {other:?} across ranks"))),
    }
}

fn buffer(tensor: &Tensor) -> Result<Buffer> {
    if !tensor.is_contiguous() || !tensor.device().is_cuda() {
        return Err(Error::fault("NCCL needs a contiguous tensor on the card"));
    }
    Ok(tensor.data_ptr())
}
