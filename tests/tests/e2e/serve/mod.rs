//! `serve`, over plain HTTP.

mod answers;
mod apis;
mod chunked_prefill;
mod connections;
mod keys;
mod memory;
mod ordinary;
mod prefix_cache;
mod queue;
mod refusals;
mod rig;
mod routing;
mod tasks;
