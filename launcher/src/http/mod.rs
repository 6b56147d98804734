//! An HTTP server with the limits and guards that every listener of ours has.

mod access;
mod error;
mod server;

pub use access::Access;
pub use error::{ApiError, json};
pub use server::{BindError, Running, Server};
