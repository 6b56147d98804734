//! Everything that crosses ranks: NCCL between cards, shared memory between CPU ranks.

mod group;
mod lifeline;
mod link_check;
mod nccl;
mod shared_memory;

pub use group::{Group, Invitation, Traffic};
pub use lifeline::Lifeline;
