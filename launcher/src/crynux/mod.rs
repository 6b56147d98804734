//! Everything that is particular to the Crynux network and its stock worker, bugs included.
//!
//! Each module uses only those that are declared after it.

pub mod node;

pub mod verify;

pub mod delegate;

pub mod wire;

pub mod task;

pub mod release;
