//! Self-verification. The stock worker's answers to real tasks are kept, and the tasks are run again
//! natively while the node is idle. Enough agreement records a pass, and one difference ends it.

mod attempt;
mod delegate_cache;
mod evidence;
mod kept;
mod options;
mod policy;
mod replayer;

pub use attempt::Sides;
pub use options::ReplayOptions;
pub use replayer::Replayer;
