//! The worker that a Crynux node starts: it takes tasks from the node's WebSocket, and runs each
//! one here or on the [`delegate`](crate::crynux::delegate).
//!
//! [`session`] receives a task, [`examine`] prepares it and looks it up in the records, [`route`]
//! chooses a side, and [`dispatch`] runs it there. Between tasks, [`replay`] repeats the delegate's
//! tasks natively, which is how a model earns its pass. [`placement`] decides when either may unload
//! a model.

mod devices;
mod dispatch;
mod downloads;
mod examine;
mod inference;
mod lifecycle;
mod native;
mod open_models;
mod placement;
mod relay;
mod replay;
mod results;
mod route;
mod session;
mod settings;
mod statistics;
mod status_page;

pub use lifecycle::{NodeError, NodeOptions, before_exit, serve};
pub use replay::ReplayOptions;
pub use settings::{LogSettings, Settings};
