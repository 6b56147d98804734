//! What the launcher and its ranks agree on. Nothing here needs libtorch.
//!
//! A *rank* is a process, a *shard* its slice of a tensor, a *stage* its run of layers, and a
//! *group* the ranks of one plan.

pub mod bitsandbytes;
pub mod codec;
pub mod description;
pub mod diffusion;
pub mod draft;
pub mod failure;
pub mod frames;
pub mod images;
pub mod job;
pub mod links;
pub mod mask;
pub mod measure;
pub mod message;
pub mod plan;
pub mod progress;
pub mod span;
pub mod step;
pub mod weights;
