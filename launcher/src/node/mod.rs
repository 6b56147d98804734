//! The worker that a Crynux node starts: it takes tasks from the node's WebSocket, and runs each
//! one here or on the [`delegate`](crate::delegate).

pub mod frames;
pub mod socket;
