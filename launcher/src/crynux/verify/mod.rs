//! Proof that this machine gives the stock worker's bytes, and the records of it that `node` obeys.

mod cases;
mod comparison;
mod conditions;
mod features;
mod images;
mod installation;
mod native;
mod records;
mod report;

pub use cases::{Tasks, Trial};
pub use comparison::{Comparison, VerifyError};
pub use conditions::{Conditions, Setting, as_verified, surroundings};
pub use features::Features;
pub use installation::Libtorch;
pub use records::{Records, RecordsError, RecordsOption, Uncovered};
pub use report::Report;
