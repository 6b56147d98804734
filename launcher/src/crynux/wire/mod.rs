//! The WebSocket protocol between a node and its worker.

pub mod frames;
pub mod socket;
