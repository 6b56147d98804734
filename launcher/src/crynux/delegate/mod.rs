//! Runs the stock worker as a child process, and acts as its node.

mod client;
mod error;
mod listener;
mod orphans;
mod process;
mod settings;

pub use client::{Delegate, Upstream};
pub use error::DelegateError;
pub use settings::DelegateSettings;
