//! Several launchers on loopback, each standing for a machine.

mod exec;
mod losses;
mod refusals;
mod rendezvous;
mod starters;
