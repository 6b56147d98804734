//! Runs the stock worker as a child process, and acts as its node.

mod client;
mod error;
mod listener;
mod orphans;
mod settings;

pub use client::Delegate;
pub use error::DelegateError;
pub use settings::DelegateSettings;
