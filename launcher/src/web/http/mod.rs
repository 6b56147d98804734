//! An HTTP server with the limits and guards that every listener of ours has.

mod access;
mod body_deadline;
mod connections;
mod cors;
mod error;
mod in_flight;
mod key;
mod read_ahead;
mod request_log;
mod server;
#[cfg(test)]
mod tests;

pub use access::{Access, AccessError, AccessOptions};
pub use body_deadline::BodyDeadline;
pub use connections::WANTED_DESCRIPTORS;
pub use error::{ApiError, json};
pub use key::KeyOptions;
pub use request_log::RequestLog;
pub use server::{BindError, Running, Server};
