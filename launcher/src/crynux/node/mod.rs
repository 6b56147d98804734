//! The worker that a Crynux node starts: it takes tasks from the node's WebSocket, and runs each
//! one here or on the [`delegate`](crate::crynux::delegate).

mod dispatch;
mod lifecycle;
mod native;
mod relay;
mod results;
mod route;
mod session;
mod settings;
mod status_page;

pub use lifecycle::{NodeError, NodeOptions, before_exit, serve};
pub use settings::{LogSettings, Settings};
