//! `serve`, over plain HTTP.

mod answers;
mod refusals;
mod rig;
mod routing;
