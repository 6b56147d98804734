//! Self-verification. The stock worker's answers to real tasks are kept, and the tasks are run again
//! natively while the node is idle. Enough agreement records a pass, and one difference ends it.

mod attempt;
mod evidence;
mod kept;
mod options;
mod replayer;

pub use attempt::IdleWorker;
pub use evidence::{Answered, StockText};
pub use options::ReplayOptions;
pub use replayer::Replayer;
