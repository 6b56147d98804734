//! The stock worker, run as a child whose node we are.

mod client;
mod error;
mod listener;
mod orphans;
mod settings;

pub use client::Delegate;
pub use error::DelegateError;
pub use settings::DelegateSettings;
