//! Crynux's tasks over HTTP.

pub mod tasks;
