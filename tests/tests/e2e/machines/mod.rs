//! Several launchers on loopback, each standing for a machine.

mod exec;
mod losses;
mod network;
mod refusals;
pub mod rendezvous;
mod starters;
