//! `node`, between a stand-in node and a stand-in for the stock worker.

mod alone;
mod bitsandbytes;
mod by_commit;
mod delegated;
mod downloads;
mod life_cycle;
mod memory;
mod relaying;
mod replays;
pub mod rig;
pub mod web;
