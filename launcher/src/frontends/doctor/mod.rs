//! `doctor`: what would stop or slow tasks on this machine, and how to fix it.
//!
//! Facts are gathered first, each under a deadline. A pure function then judges them.

mod checks;
mod facts;
mod gather;
mod peer_copy;
mod ranks;
mod report;

pub use gather::examine;
pub use report::Report;
