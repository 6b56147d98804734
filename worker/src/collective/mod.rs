//! Everything that crosses ranks: our own exchange or NCCL between cards, and shared memory between
//! CPU ranks. `join` forms a [`Group`] from the links that pass their check.

mod abort;
pub mod bench;
mod bootstrap;
mod columns;
mod exchange;
#[cfg(test)]
mod faulty;
mod group;
mod join;
mod link;
mod link_check;
mod mailboxes;
mod nccl;
mod shared_memory;
mod timing;

pub use abort::AbortHandle;
pub use columns::Columns;
pub use exchange::{Put, with_put};
pub use group::{CapturedCollectives, Group};
pub use join::{Rendezvous, join};
