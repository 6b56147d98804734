//! cuBLASLt, for matmuls of 16-bit matrices with a kernel of the caller's choice.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::CUstream;
use tch::{Kind, Tensor};

use super::cuda::Stream;
use super::library::{Library, loaded_path, once};
use crate::error::{Error, Result};

// From `cublasLt.h` and the headers that it includes.
const REAL_32F: c_int = 0;
const REAL_16F: c_int = 2;
const REAL_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const DESCRIPTION_TRANSPOSE_A: c_int = 3;
const PREFERENCE_REDUCTION_SCHEMES: c_int = 3;
const STATUS_ALLOC_FAILED: c_int = 3;

const CANDIDATES: usize = 8;

type Raw = *mut c_void;
type Destroy = unsafe extern "C" fn(Raw) -> c_int;
type Set = unsafe extern "C" fn(Raw, c_int, &c_int, usize) -> c_int;
type Algorithm = [u64; 8];

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Candidate {
    algorithm: Algorithm,
    workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

#[rustfmt::skip]
struct Api {
    handle: (unsafe extern "C" fn(&mut Raw) -> c_int, Destroy),
    description: (unsafe extern "C" fn(&mut Raw, c_int, c_int) -> c_int, Destroy, Set),
    layout: (unsafe extern "C" fn(&mut Raw, c_int, i64, i64, i64) -> c_int, Destroy),
    preference: (unsafe extern "C" fn(&mut Raw) -> c_int, Destroy, Set),
    heuristic: Heuristic,
    matmul: Matmul,
}

type Heuristic = unsafe extern "C" fn(
    Raw,
    Raw,
    Raw,
    Raw,
    Raw,
    Raw,
    Raw,
    c_int,
    *mut Candidate,
    &mut c_int,
) -> c_int;
#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    Raw, Raw, &f32, Raw, Raw, Raw, Raw, &f32, Raw, Raw, Raw, Raw, &Algorithm, Raw, usize, CUstream,
) -> c_int;

fn api() -> Result<&'static Api> {
    once!(Api, {
        let path = loaded_path("libcublasLt.so")
            .ok_or_else(|| Error::configuration("this libtorch has no cuBLASLt"))?;
        let library = Library::open(&path)?;
        // SAFETY: each field has the signature that `cublasLt.h` gives the function.
        unsafe {
            Ok(Api {
                handle: (
                    library.function(c"cublasLtCreate")?,
                    library.function(c"cublasLtDestroy")?,
                ),
                description: (
                    library.function(c"cublasLtMatmulDescCreate")?,
                    library.function(c"cublasLtMatmulDescDestroy")?,
                    library.function(c"cublasLtMatmulDescSetAttribute")?,
                ),
                layout: (
                    library.function(c"cublasLtMatrixLayoutCreate")?,
                    library.function(c"cublasLtMatrixLayoutDestroy")?,
                ),
                preference: (
                    library.function(c"cublasLtMatmulPreferenceCreate")?,
                    library.function(c"cublasLtMatmulPreferenceDestroy")?,
                    library.function(c"cublasLtMatmulPreferenceSetAttribute")?,
                ),
                heuristic: library.function(c"cublasLtMatmulAlgoGetHeuristic")?,
                matmul: library.function(c"cublasLtMatmul")?,
            })
        }
    })
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        STATUS_ALLOC_FAILED => Err(Error::from_torch("cuBLASLt is out of memory")),
        _ => Err(Error::fault(format!("cuBLASLt failed with status {status}"))),
    }
}

/// One of cuBLASLt's objects.
struct Owned(Raw, Destroy);

impl Owned {
    fn new(destroy: Destroy, create: impl FnOnce(&mut Raw) -> c_int) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw)).map(|()| Self(raw, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is the function that ends its kind.
        unsafe { self.1(self.0) };
    }
}

/// `[tokens, depth]` times the transpose of `[outputs, depth]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: i64,
    pub outputs: i64,
    pub depth: i64,
    /// How far apart the rows of the result lie.
    pub width: i64,
    pub kind: Kind,
}

impl Shape {
    pub fn of(input: &Tensor, sums: &Tensor) -> Result<Self> {
        let ((tokens, outputs), (_, depth)) = (sums.size2()?, input.size2()?);
        Ok(Self { tokens, outputs, depth, width: sums.stride()[0], kind: sums.f_kind()? })
    }
}

/// A shape with one of the kernels that can compute it.
pub struct MatmulAlgorithm {
    shape: Shape,
    /// The operation, and the layouts of the matrix, the input and the result.
    objects: Rc<[Owned; 4]>,
    algorithm: Algorithm,
}

pub struct Blas {
    api: &'static Api,
    handle: Owned,
}

impl Blas {
    pub fn new() -> Result<Self> {
        let api = api()?;
        // SAFETY: the reference is valid for the call.
        Ok(Self { api, handle: Owned::new(api.handle.1, |raw| unsafe { api.handle.0(raw) })? })
    }

    /// The kernels that need no workspace and do not split the depth, fastest first by
    /// cuBLASLt's guess.
    pub fn algorithms_without_split_k(&self, shape: Shape) -> Result<Vec<MatmulAlgorithm>> {
        let Api { description, layout, preference, heuristic, .. } = self.api;
        let dtype = if shape.kind == Kind::Half { REAL_16F } else { REAL_16BF };
        let (mut candidates, mut found) = ([Candidate::default(); CANDIDATES], 0);
        // SAFETY: every object is live, every attribute is an int, and there is room for as many
        // candidates as are asked for.
        let objects = unsafe {
            // Its matrices are column-major, so it sees the transposes of ours.
            let columns = |height, count, stride| {
                Owned::new(layout.1, |raw| layout.0(raw, dtype, height, count, stride))
            };
            let objects = [
                Owned::new(description.1, |raw| description.0(raw, COMPUTE_32F, REAL_32F))?,
                columns(shape.depth, shape.outputs, shape.depth)?,
                columns(shape.depth, shape.tokens, shape.depth)?,
                columns(shape.outputs, shape.tokens, shape.width)?,
            ];
            let [operation, matrix, input, result] = objects.each_ref().map(|object| object.0);
            check(description.2(operation, DESCRIPTION_TRANSPOSE_A, &1, size_of::<c_int>()))?;
            let preferences = Owned::new(preference.1, |raw| preference.0(raw))?;
            check(preference.2(
                preferences.0,
                PREFERENCE_REDUCTION_SCHEMES,
                &0,
                size_of::<c_int>(),
            ))?;
            // A shape that it cannot compute leaves `found` at 0.
            let (room, list) = (CANDIDATES as c_int, candidates.as_mut_ptr());
            heuristic(
                self.handle.0,
                operation,
                matrix,
                input,
                result,
                result,
                preferences.0,
                room,
                list,
                &mut found,
            );
            Rc::new(objects)
        };
        let usable = candidates
            .iter()
            .take(found as usize)
            .filter(|each| each.status == 0 && each.workspace_bytes == 0);
        Ok(usable
            .map(|each| MatmulAlgorithm {
                shape,
                objects: objects.clone(),
                algorithm: each.algorithm,
            })
            .collect())
    }

    pub fn matmul(
        &self,
        chosen: &MatmulAlgorithm,
        input: &Tensor,
        matrix: &Tensor,
        sums: &Tensor,
        stream: Stream,
    ) -> Result<()> {
        assert_eq!(Shape::of(input, sums)?, chosen.shape);
        assert_eq!(matrix.size2()?, (chosen.shape.outputs, chosen.shape.depth));
        let [operation, a, b, c] = chosen.objects.each_ref().map(|object| object.0);
        let [matrix, input, result] = [matrix, input, sums].map(Tensor::data_ptr);
        // SAFETY: the objects are live and describe these tensors.
        #[rustfmt::skip]
        let status = unsafe {
            (self.api.matmul)(
                self.handle.0, operation, &1.0, matrix, a, input, b, &0.0, result, c, result, c,
                &chosen.algorithm, null_mut(), 0, stream.raw(),
            )
        };
        check(status)
    }
}
