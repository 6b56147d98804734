//! What the commands run, where that is more than a few calls. The Crynux node is in `crynux`.

pub mod bench;
pub mod doctor;
pub mod exec;
pub mod serve;
