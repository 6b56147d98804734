//! The devices that ranks may run on.

mod machine;

pub use machine::{Machine, Platform, Slot};
