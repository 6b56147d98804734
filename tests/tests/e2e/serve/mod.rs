//! `serve`, over plain HTTP.

mod answers;
mod memory;
mod refusals;
mod rig;
mod routing;
mod tasks;
