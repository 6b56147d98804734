//! Connections to the leader that have yet to prove the secret.

use std::collections::VecDeque;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// At the limit the oldest is closed, so that idle connections cannot keep a follower out.
pub struct PendingConnections {
    limit: usize,
    streams: Mutex<VecDeque<Arc<TcpStream>>>,
}

impl PendingConnections {
    pub fn new(limit: usize) -> Self {
        Self { limit, streams: Mutex::default() }
    }

    pub fn add(&self, stream: &Arc<TcpStream>) {
        let mut streams = self.lock();
        if streams.len() == self.limit
            && let Some(oldest) = streams.pop_front()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        streams.push_back(stream.clone());
    }

    pub fn remove(&self, stream: &Arc<TcpStream>) {
        self.lock().retain(|other| !Arc::ptr_eq(other, stream));
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<TcpStream>>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
