use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crynux_tests::Launch;

pub const SECRET: (&str, &str) = ("CRYNUX_LAUNCH_SECRET", "known to these tests alone");

/// Where two launchers meet.
pub struct Rendezvous(pub String);

impl Rendezvous {
    /// Its port lies below those that the kernel hands out, so it stays free until it is used.
    pub fn new() -> Self {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let next =
            || 20_000 + (std::process::id() % 90 * 100 + TAKEN.fetch_add(1, Relaxed)) % 9_000;
        let mut addresses = std::iter::repeat_with(|| format!("127.0.0.1:{}", next()));
        Self(addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap())
    }

    pub fn machine(&self, number: usize, launch: Launch) -> Launch {
        let launch = launch.option("--nnodes", "2").option("--node-rank", number.to_string());
        launch.option("--rendezvous", &self.0).env(SECRET.0, SECRET.1)
    }
}
