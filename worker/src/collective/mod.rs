//! Everything that crosses ranks: NCCL between cards, shared memory between CPU ranks.

mod abort;
pub mod bench;
#[cfg(test)]
mod faulty;
mod group;
mod link_check;
mod mailboxes;
mod nccl;
mod shared_memory;
mod transport;

pub use abort::AbortHandle;
pub use group::{CapturedCollectives, Group, Rendezvous};
