//! Safe wrappers over `shim.cpp`.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use crynux_protocol::message::LoadedLibrary;
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::cuda::Stream;
use crate::error::{Error, Result};

/// Null, or the text of an exception, which lasts until the thread's next call into the shim.
#[repr(transparent)]
#[must_use]
struct Caught(*const c_char);

unsafe extern "C" {
    safe fn crynux_torch_version() -> *const c_char;
    safe fn crynux_use_stock_settings() -> Caught;
    safe fn crynux_allow_tf32_convolutions(allow: bool) -> Caught;
    safe fn crynux_stream_new(stream: &mut *mut c_void) -> Caught;
    fn crynux_stream_use(stream: *mut c_void) -> Caught;
    safe fn crynux_release_cached_memory() -> Caught;
    safe fn crynux_pinned_bytes(size: i64, tensor: &mut *mut C_tensor) -> Caught;
    safe fn crynux_generator_new(cuda: bool, seed: u64, generator: &mut *mut c_void) -> Caught;
    fn crynux_generator_exponential(generator: *mut c_void, tensor: *const C_tensor) -> Caught;
    fn crynux_generator_normal(generator: *mut c_void, tensor: *const C_tensor) -> Caught;
    fn crynux_generator_free(generator: *mut c_void);
    fn crynux_graph_begin(sibling: *mut c_void, graph: &mut *mut c_void) -> Caught;
    fn crynux_graph_end(graph: *mut c_void) -> Caught;
    fn crynux_graph_replay(graph: *mut c_void) -> Caught;
    fn crynux_graph_free(graph: *mut c_void);
}

impl Caught {
    fn check(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the shim returned a C string, and has not been called since.
        Err(Error::from_torch(&unsafe { CStr::from_ptr(self.0) }.to_string_lossy()))
    }
}

/// The version that the rank was built against, and the library that it runs on.
pub fn describe() -> LoadedLibrary {
    // SAFETY: the shim returns a string literal.
    let version = unsafe { CStr::from_ptr(crynux_torch_version()) }.to_string_lossy();
    super::library::describe("libtorch", version.into(), "libtorch_cpu.so")
}

/// Sets the switches that the stock worker sets, for the whole process.
pub fn use_stock_settings() -> Result<()> {
    crynux_use_stock_settings().check()
}

/// Lets the float32 convolutions that `body` queues multiply on tensor cores.
pub fn with_tf32_convolutions<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    crynux_allow_tf32_convolutions(true).check()?;
    let outcome = body();
    crynux_allow_tf32_convolutions(false).check().and(outcome)
}

/// A stream of libtorch's pool, which lasts as long as the process.
pub fn new_stream() -> Result<Stream> {
    let mut stream = null_mut();
    crynux_stream_new(&mut stream).check()?;
    // SAFETY: libtorch never destroys the streams of its pool.
    Ok(unsafe { Stream::from_raw(stream.cast()) })
}

/// The same two streams every time. The pool hands its few out in a ring, so a rank that kept
/// asking would be given its main stream again.
pub fn side_streams() -> Result<[Stream; 2]> {
    thread_local!(static STREAMS: Result<[Stream; 2]> = new_stream().and_then(|first| Ok([first, new_stream()?])));
    STREAMS.with(Clone::clone)
}

thread_local!(static CURRENT_STREAM: Cell<Option<Stream>> = const { Cell::new(None) });

/// Makes this thread's tensor operations run on `stream`.
pub fn use_stream(stream: Stream) -> Result<()> {
    // SAFETY: a `Stream` is valid for the life of the process.
    unsafe { crynux_stream_use(stream.raw().cast()) }.check()?;
    CURRENT_STREAM.set(Some(stream));
    Ok(())
}

/// The stream that this thread last gave to [`use_stream`].
pub fn current_stream() -> Result<Stream> {
    CURRENT_STREAM.get().ok_or_else(|| Error::fault("this thread has no stream"))
}

/// Gives the card's unused blocks back to the driver.
pub fn release_cached_memory() -> Result<()> {
    crynux_release_cached_memory().check()
}

/// Uninitialised host memory that the card can copy from while the host goes on.
pub fn pinned(shape: &[i64], kind: Kind) -> Result<Tensor> {
    let size = shape.iter().product::<i64>() * kind.elt_size_in_bytes() as i64;
    let mut bytes = null_mut();
    crynux_pinned_bytes(size, &mut bytes).check()?;
    // SAFETY: the shim made this `at::Tensor` with `new`, as tch does its own.
    Ok(unsafe { Tensor::from_ptr(bytes) }.f_view_dtype(kind)?.f_view(shape)?)
}

/// A random generator of one task. It draws what the global one would after `manual_seed`.
pub struct Generator(*mut c_void);

// SAFETY: libtorch's generators belong to no thread, and this one has a single owner.
unsafe impl Send for Generator {}

impl Generator {
    pub fn new(device: tch::Device, seed: u64) -> Result<Self> {
        let mut generator = null_mut();
        crynux_generator_new(device.is_cuda(), seed, &mut generator).check()?;
        Ok(Self(generator))
    }

    /// Fills `tensor` from the exponential distribution of rate 1.
    pub fn exponential(&mut self, tensor: &mut Tensor) -> Result<()> {
        // SAFETY: both pointers are live, and a `C_tensor` is an `at::Tensor`.
        unsafe { crynux_generator_exponential(self.0, tensor.as_ptr()) }.check()
    }

    /// Fills `tensor` as `torch.randn` would.
    pub fn normal(&mut self, tensor: &mut Tensor) -> Result<()> {
        // SAFETY: both pointers are live, and a `C_tensor` is an `at::Tensor`.
        unsafe { crynux_generator_normal(self.0, tensor.as_ptr()) }.check()
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        // SAFETY: the shim made this pointer, and nothing else holds it.
        unsafe { crynux_generator_free(self.0) }
    }
}

/// Work that was captured from the thread's stream and can be replayed on it.
pub struct Graph(*mut c_void);

/// A graph that is being captured. Dropping it ends the capture and discards the graph.
pub struct Capture(Option<Graph>);

impl Capture {
    /// With a `sibling` the two share memory, and must be replayed in the order of capture.
    pub fn begin(sibling: Option<&Graph>) -> Result<Self> {
        let mut graph = null_mut();
        let sibling = sibling.map_or(null_mut(), |sibling| sibling.0);
        // SAFETY: `sibling` is null or a live graph.
        unsafe { crynux_graph_begin(sibling, &mut graph) }.check()?;
        Ok(Self(Some(Graph(graph))))
    }

    pub fn end(mut self) -> Result<Graph> {
        self.close().expect("only `end` and `drop` close a capture")
    }

    fn close(&mut self) -> Option<Result<Graph>> {
        let graph = self.0.take()?;
        // SAFETY: the graph is live, and this thread is capturing it.
        Some(unsafe { crynux_graph_end(graph.0) }.check().map(|()| graph))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.close();
    }
}

impl Graph {
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph is live and its capture has ended.
        unsafe { crynux_graph_replay(self.0) }.check()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the shim made this pointer, and nothing else holds it.
        unsafe { crynux_graph_free(self.0) }
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    #[test]
    fn generators_do_not_disturb_each_other() {
        let draw = |generator: &mut Generator| {
            let mut noise = Tensor::empty([64], (Kind::Float, Device::Cpu));
            generator.exponential(&mut noise).unwrap();
            noise
        };
        let [mut alone, mut mixed, mut other] =
            [5, 5, 6].map(|seed| Generator::new(Device::Cpu, seed).unwrap());
        for _ in 0..3 {
            let expected = draw(&mut alone);
            assert!(!expected.equal(&draw(&mut other)));
            assert!(expected.equal(&draw(&mut mixed)));
        }
    }
}
