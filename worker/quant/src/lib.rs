//! Quantised weights, without libtorch.
//!
//! A [`Reader`] turns a file's bytes into [`Row`]s, as does [`quantize`] for 16-bit weights.
//! [`Tiles`] packs rows into the layout that the kernels of every device read.

pub mod cpu;
mod gguf;
pub mod minifloat;
mod quantize;
mod quantized;
pub mod random;
mod reader;
mod row;
mod strided;
mod tiles;

pub use quantize::quantize;
pub use reader::{Files, FloatRows, Invalid, QuantizedRows, Reader};
pub use row::{IQ4_VALUES, Row};
pub use tiles::{Tiles, column_of};
