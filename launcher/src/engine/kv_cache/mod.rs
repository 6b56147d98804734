//! Who has which part of a group's cache. Nothing here does I/O, and ranks decide none of it.
//!
//! `budget` says how much a job takes. Under `invariant` the `manager` gives each task an
//! `allocation`, whose `tables` have blocks from one `pool` of each kind. A block that a prompt has
//! filled stays in its pool under a key (`prefix`), until its memory is needed.

mod allocation;
mod budget;
mod manager;
mod pool;
mod prefix;
mod tables;

pub use budget::KvCacheBudget;
pub use manager::{BlockManager, CacheUsage};
pub use prefix::{PictureDigest, PrefixKeys, picture_digest};
