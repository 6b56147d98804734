//! `doctor` and NUMA pinning, on stub drivers and on this machine's CPU.

mod cards;
mod installation;
mod peer_access;
mod pinning;
mod rig;
