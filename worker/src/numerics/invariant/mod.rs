//! `invariant` numerics: the same bits on any number of ranks, in either mode, alone or in a batch.
//!
//! Every matrix is split by its outputs, so no sum crosses ranks, and the order of every sum
//! depends on the model and the phase alone. `pass` is the decoder's blocks over a backend's
//! kernels, and `model` runs the launcher's steps on the tasks in flight. A `drafter` is a second,
//! smaller decoder over the same kernels.

mod attention;
mod backend;
mod blocks;
mod common_blocks;
mod cpu;
mod cuda;
mod drafter;
mod feed_forward;
mod fp8_cache;
mod host_experts;
mod images;
mod layer;
mod linear_attention;
mod mixer;
mod model;
mod pass;
mod rope;
mod stage;
mod task;

pub use model::load;
