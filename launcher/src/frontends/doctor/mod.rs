//! `doctor`: what would stop or slow tasks on this machine, and how to fix it.
//!
//! Facts are gathered first, each under a timeout. Pure `checks` then turn them into findings.

mod checks;
mod facts;
mod gather;
mod peer_copy;
mod ranks;
mod report;

pub use gather::diagnose;
pub use report::Report;
