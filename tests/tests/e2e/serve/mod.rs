//! `serve`, over plain HTTP.

mod answers;
mod connections;
mod keys;
mod memory;
mod queue;
mod refusals;
mod rig;
mod routing;
mod tasks;
