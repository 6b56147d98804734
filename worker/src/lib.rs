//! One rank: a device, its shard of the weights, kernels, collectives and sampling. It knows
//! nothing of Crynux, HTTP or text.
//!
//! The control thread reads the launcher's commands and can abort a generation. The compute
//! thread executes them in order. The reporter waits for the device, so that the compute thread
//! can run a step ahead of it.
//!
//! A module uses only those on its own line or below:
//!
//! - `control`, `executor`, `reporter`: the three threads. `measure`, `peer_copy`: diagnostics.
//! - `numerics`: a decoder's blocks, under `reference` or `invariant`.
//! - `decoder`, `vision`, `diffusion`: the networks.
//! - `nn`: shared building blocks. `collective`: transports. `weights`: loading.
//! - `stopwatch`: step timings. `kernels`: compiling CUDA.
//! - `device`, `sys`, `error`: the device, foreign libraries, and errors.

mod collective;
mod control;
mod decoder;
mod device;
mod diffusion;
mod error;
mod executor;
mod kernels;
mod measure;
mod nn;
mod numerics;
mod peer_copy;
mod reporter;
mod stopwatch;
mod sys;
mod vision;
mod weights;

pub use control::run;
