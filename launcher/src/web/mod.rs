//! The HTTP server, status page and metrics that `serve` and `node` share.

pub mod http;
pub mod status;
