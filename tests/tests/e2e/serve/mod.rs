//! `serve`, over plain HTTP.

mod answers;
mod chunked_prefill;
mod connections;
mod keys;
mod memory;
mod prefix_cache;
mod queue;
mod refusals;
mod rig;
mod routing;
mod tasks;
