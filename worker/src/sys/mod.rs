//! Thin wrappers over everything foreign: the C++ shim, the CUDA driver, NCCL and Linux.

pub mod cuda;
pub mod host_memory;
mod library;
pub mod nccl;
pub mod os;
pub mod segment;
pub mod torch;
