//! Rank processes: installing, starting and supervising them, on this machine and on others.
//!
//! Each module uses only those that are declared after it.

pub mod supervisor;

pub mod cluster;

pub mod host;

pub mod install;
