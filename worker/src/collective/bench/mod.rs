//! `bench collectives`: checks and times each collective.

mod collectives;
mod nccl;
mod run;
mod shared_memory;

pub(super) use collectives::BenchCollectives;
pub use run::run;
