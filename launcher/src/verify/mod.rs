//! Proof that this machine gives the stock worker's bytes, and the records of it that `node` obeys.

mod conditions;
mod digests;
mod features;
mod installation;
mod records;

pub use conditions::{Conditions, Setting};
pub use digests::UnreadableFile;
pub use features::Features;
pub use records::{Records, RecordsError, RecordsOption, Uncovered};
