//! Checks that this machine gives the stock worker's bytes, and keeps the records that `node`
//! obeys.

mod cases;
mod comparison;
mod conditions;
mod features;
mod groups;
mod images;
mod installation;
mod native;
mod records;
mod report;
mod score;
mod tally;

pub use cases::{TestCase, TestCases};
pub use comparison::{Comparison, VerifyError};
pub use conditions::{Conditions, RunContext, check_transport, environment_identity};
pub use features::Features;
pub use installation::{Libtorch, check_libraries};
pub use records::{Records, RecordsError, RecordsOption, Uncovered};
pub use report::Report;
pub use score::Score;
pub use tally::{Agreement, Tally, Timing};
