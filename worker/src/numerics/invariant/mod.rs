//! `invariant` numerics: the same bits on any number of ranks, in either mode, alone or in a batch.
//!
//! Every matrix is split by its outputs, so no sum crosses ranks, and the order of every sum
//! depends on the model and the phase alone. `pass` is the decoder's blocks over a backend's
//! kernels, and `model` the tasks in flight.

mod backend;
mod cpu;
mod cuda;
mod gather;
mod images;
mod layer;
mod linear_attention;
mod model;
mod pages;
mod pass;
mod rope;
mod stage;

pub use model::load;
