//! bitsandbytes' C functions, from its Python package.
//!
//! They take bare addresses and report nothing: after a failed launch they end the process. So each
//! wrapper checks the tensors that it is given.

mod cpu;
mod cuda;
mod cuda_int8;

use std::ffi::{CString, c_void};
use std::path::PathBuf;

use crynux_protocol::bitsandbytes;
use crynux_protocol::description::FourBit;
use tch::{Kind, Tensor};

pub use self::cpu::CpuLibrary;
pub use self::cuda::CudaLibrary;
use super::host_memory::byte_size;
use super::library::{Library, loaded_path};
use crate::error::{Error, Result};

type Pointer = *const c_void;

/// Its arguments are a table, the input, the scales, the output, a block's size and the count.
type Quantize<Int> = unsafe extern "C" fn(Pointer, Pointer, Pointer, Pointer, Int, Int);

const KINDS: [(Kind, &str); 3] =
    [(Kind::Float, "fp32"), (Kind::Half, "fp16"), (Kind::BFloat16, "bf16")];

/// A tensor in blocks, each of which has a float32 scale.
pub struct Blocks {
    pub codes: Tensor,
    pub scales: Tensor,
}

/// A matrix's scales after double quantisation: `table[code] × scale + offset`.
pub struct QuantizedScales {
    /// A byte for each block of the matrix.
    pub codes: Tensor,
    pub table: Tensor,
    pub offset: Tensor,
}

/// A function for each of [`KINDS`].
struct ByKind<F>([F; 3]);

impl<F: Copy> ByKind<F> {
    /// # Safety
    /// `F` must be the type of the functions, whose names are `pattern` with a kind for its `*`.
    unsafe fn load(library: &Library, pattern: &str) -> Result<Self> {
        // SAFETY: the caller vouches for the type.
        let [a, b, c] =
            KINDS.map(|(_, it)| unsafe { function(library, &pattern.replace('*', it)) });
        Ok(Self([a?, b?, c?]))
    }

    fn of(&self, tensor: &Tensor) -> F {
        let index = KINDS.iter().position(|(kind, _)| *kind == tensor.kind());
        self.0[index.expect("a model's dtype is one of the three")]
    }
}

/// # Safety
/// `F` must be the function pointer type of `name`.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    let lacks = || Error::configuration(format!("bitsandbytes' library lacks {name}"));
    // SAFETY: the caller vouches for the type.
    unsafe { library.function(&CString::new(name).map_err(|_| lacks())?) }.map_err(|_| lacks())
}

fn find(is_cuda: bool) -> Result<PathBuf> {
    let libtorch = loaded_path("libtorch_cpu.so").unwrap_or_default();
    let torch = libtorch.ancestors().nth(2).unwrap_or(&libtorch);
    bitsandbytes::find(torch, is_cuda).map_err(|missing| Error::configuration(missing.to_string()))
}

/// The address of a contiguous tensor of exactly this size.
fn address(tensor: &Tensor, bytes: usize) -> Pointer {
    assert!(tensor.is_contiguous() && byte_size(tensor) == bytes);
    tensor.data_ptr()
}

fn whole(tensor: &Tensor) -> Pointer {
    address(tensor, byte_size(tensor))
}

impl Blocks {
    /// The addresses of the 4-bit codes and the scales of `count` weights.
    fn of_weights(&self, count: usize) -> [Pointer; 2] {
        let blocks = count.div_ceil(FourBit::BLOCK);
        [address(&self.codes, count.div_ceil(2)), address(&self.scales, 4 * blocks)]
    }

    /// The addresses of the 8-bit codes and the scales of `count` scales.
    fn of_scales(&self, count: usize) -> [Pointer; 2] {
        let blocks = count.div_ceil(FourBit::SCALE_BLOCK);
        [address(&self.codes, count), address(&self.scales, 4 * blocks)]
    }
}

fn int(count: usize) -> Result<i32> {
    let large = |_| Error::configuration(format!("bitsandbytes cannot count to {count}"));
    i32::try_from(count).map_err(large)
}

fn table_address(table: &Tensor) -> Pointer {
    address(table, 4 * 256)
}
