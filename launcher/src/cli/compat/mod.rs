//! The options of torchrun, vLLM and llama.cpp, for `exec`, `serve` and `chat`.
//!
//! An option with a meaning of its own is an ordinary clap argument. The others are rows of a
//! [`Dialect`], which `rewrite` applies before clap sees the command line.

mod chat_dialect;
mod dialect;
mod replica_options;
mod rewrite;
mod server_dialect;
mod server_options;
mod speculation_options;
#[cfg(test)]
mod tests;
mod torchrun_dialect;
mod torchrun_options;

use dialect::Dialect;
pub use replica_options::ReplicaOptions;
pub use rewrite::{Rewritten, rewrite};
pub use server_options::ServerOptions;
pub use torchrun_options::{TorchrunOptions, parse_nnodes};

const DIALECTS: [&Dialect; 3] =
    [&chat_dialect::DIALECT, &server_dialect::DIALECT, &torchrun_dialect::DIALECT];
