//! Everything that crosses ranks: NCCL between cards, shared memory between CPU ranks.

#[cfg(test)]
mod faulty;
mod group;
mod lifeline;
mod link_check;
mod mailboxes;
mod nccl;
mod shared_memory;
mod transport;
pub mod trial;

pub use group::{Group, Rendezvous, Traffic};
pub use lifeline::AbortHandle;
