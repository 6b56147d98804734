//! Loading and launching our own kernels.
//!
//! A launch checks its arguments against the sizes that the kernel declares, so the host's memory
//! is safe. A wrong address is a fault on the card, which ends the rank like any other.

use std::ffi::{CString, c_void};
use std::rc::Rc;

use cudarc::driver::result::{self, function};
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use tch::Tensor;

use super::cuda::{Card, Stream};
use crate::error::{Error, Result};

/// From Hopper on, a kernel may start while the one before it ends.
const OVERLAPPING_ARCHITECTURE: u32 = 90;

/// A value with the layout of a kernel's parameter.
pub trait Argument {}

impl Argument for i32 {}
impl Argument for i64 {}
impl Argument for f32 {}
impl Argument for Address {}
impl<const N: usize> Argument for [i32; N] {}

/// Where a tensor is on the card. libtorch reuses memory in stream order, so the tensor need only
/// last until the kernel is queued.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub(super) u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn of(tensor: &Tensor) -> Self {
        Self(tensor.data_ptr() as u64)
    }

    pub fn or_null(tensor: &Option<Tensor>) -> Self {
        tensor.as_ref().map_or(Self::NULL, Self::of)
    }

    pub fn of_element(tensor: &Tensor, index: usize) -> Self {
        Self::of(tensor).plus(index * tensor.kind().elt_size_in_bytes())
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    pub fn is_aligned(self, bytes: u64) -> bool {
        self.0.is_multiple_of(bytes)
    }
}

impl From<Address> for i64 {
    fn from(address: Address) -> Self {
        address.0 as Self
    }
}

struct Loaded {
    raw: sys::CUmodule,
    overlaps: bool,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: no kernel of the module is left, and none runs once the card has been waited for.
        let _ =
            result::ctx::synchronize().and_then(|()| unsafe { result::module::unload(self.raw) });
    }
}

pub struct Module(Rc<Loaded>);

impl Module {
    pub fn load(card: Card, binary: &[u8]) -> Result<Self> {
        let overlaps = card.architecture()? >= OVERLAPPING_ARCHITECTURE;
        // SAFETY: NVRTC made this image, and a cached one has passed its hash.
        let raw = unsafe { result::module::load_data(binary.as_ptr().cast()) }?;
        Ok(Self(Rc::new(Loaded { raw, overlaps })))
    }

    /// The kernel must call `await_inputs` as `common.cuh` says.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        // SAFETY: the module is loaded.
        let raw = unsafe {
            result::module::get_function(self.0.raw, CString::new(name).unwrap_or_default())
        }?;
        let size_of_parameter = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function is loaded, and the pointers are valid for the call.
            unsafe { sys::cuFuncGetParamInfo(raw, index, &mut offset, &mut size) }
                .result()
                .ok()
                .map(|()| size)
        };
        let parameters = (0..).map_while(size_of_parameter).collect();
        Ok(Kernel { raw, name: name.into(), parameters, shared_bytes: 0, module: self.0.clone() })
    }
}

pub struct Kernel {
    raw: sys::CUfunction,
    name: String,
    /// The size of each parameter.
    parameters: Vec<usize>,
    shared_bytes: u32,
    module: Rc<Loaded>,
}

impl Kernel {
    pub fn with_shared_memory(mut self, bytes: usize) -> Result<Self> {
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        unsafe { function::set_function_attribute(self.raw, limit, bytes as i32) }?;
        self.shared_bytes = bytes as u32;
        Ok(self)
    }

    pub fn launch(
        &self,
        stream: Stream,
        grid: [usize; 3],
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        self.launch_with_shared_memory(stream, grid, threads, self.shared_bytes as usize, arguments)
    }

    /// `shared_bytes` is at most what [`Self::with_shared_memory`] was given.
    pub fn launch_with_shared_memory(
        &self,
        stream: Stream,
        grid: [usize; 3],
        threads: usize,
        shared_bytes: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if !arguments
            .iter()
            .map(|&argument| size_of_val(argument))
            .eq(self.parameters.iter().copied())
        {
            return Err(Error::fault(format!(
                "{} takes arguments of {:?} bytes",
                self.name, self.parameters
            )));
        }
        let mut pointers: Vec<*mut c_void> = arguments
            .iter()
            .map(|&argument| std::ptr::from_ref(argument).cast_mut().cast())
            .collect();
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: stream.raw(),
            attrs: &mut overlap,
            numAttrs: self.module.overlaps.into(),
        };
        // SAFETY: there is a pointer for each parameter, to a value of its size, which is only
        // read.
        let launched = unsafe {
            sys::cuLaunchKernelEx(&config, self.raw, pointers.as_mut_ptr(), std::ptr::null_mut())
        };
        Ok(launched.result()?)
    }
}
