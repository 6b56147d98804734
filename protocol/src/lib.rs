//! What the launcher and its ranks agree on. Nothing here needs libtorch.
//!
//! A *rank* is a process, a *shard* its slice of a tensor, a *stage* its run of layers, and a
//! *group* the ranks of one plan.

pub mod codec;
pub mod description;
pub mod diffusion;
pub mod failure;
pub mod frames;
pub mod images;
pub mod job;
pub mod measure;
pub mod message;
pub mod plan;
pub mod progress;
pub mod step;
pub mod weights;

/// A hash of this crate, the worker and the locked dependencies: 16 hex digits, which are the same
/// for one revision however it was installed.
pub const BUILD: &str = env!("CRYNUX_BUILD");
/// As `--version` gives it, in both programs.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (build ", env!("CRYNUX_BUILD"), ")");
