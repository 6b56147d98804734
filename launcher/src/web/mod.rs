//! What `serve` and `node` both listen with: the HTTP server, and the status page and metrics.

pub mod http;
pub mod status;
