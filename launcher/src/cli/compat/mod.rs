//! The options of torchrun, vLLM and llama.cpp, for `exec` and `serve`.
//!
//! An option with a meaning of its own is an ordinary clap argument. The others are rows of a
//! [`Dialect`], which `rewrite` applies before clap sees the command line.

mod dialect;
mod rewrite;
mod server_dialect;
mod server_options;
#[cfg(test)]
mod tests;
mod torchrun_dialect;
mod torchrun_options;

use dialect::Dialect;
pub use rewrite::rewrite;
pub use server_options::ServerOptions;
pub use torchrun_options::{TorchrunOptions, parse_nnodes};

const DIALECTS: [&Dialect; 2] = [&server_dialect::DIALECT, &torchrun_dialect::DIALECT];
