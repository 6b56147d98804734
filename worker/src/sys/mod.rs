//! Thin wrappers over everything foreign: the C++ shim, the CUDA driver, NVIDIA's libraries
//! and Linux.

pub mod bitsandbytes;
pub mod blas;
pub mod cuda;
pub mod host_memory;
pub mod kernel;
mod library;
pub mod nccl;
pub mod nvrtc;
pub mod os;
pub mod peer;
pub mod pinned;
pub mod segment;
pub mod shared;
pub mod torch;
