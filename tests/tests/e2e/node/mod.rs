//! `node`, between a stand-in node and a stand-in for the stock worker.

mod alone;
mod delegated;
mod downloads;
mod life_cycle;
pub mod rig;
pub mod web;
