//! The live heap of other processes, through `tests/fixtures/heap_probe.c`.

use std::fs;
use std::thread;
use std::time::Duration;

use crynux_tests::{Launch, Process, build_library};
use tempfile::TempDir;

const LIBRARY: &str = "heap_probe.so";

pub struct HeapProbe(TempDir);

impl HeapProbe {
    pub fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        build_library("heap_probe.c", &folder.path().join(LIBRARY));
        Self(folder)
    }

    /// The ranks inherit the probe from the launcher.
    pub fn attach(&self, launch: Launch) -> Launch {
        let launch = launch.env("LD_PRELOAD", self.0.path().join(LIBRARY));
        // Freed blocks in a thread's cache would count as live.
        let launch = launch.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        launch.env("HEAP_PROBE_FOLDER", self.0.path())
    }

    /// Of processes that are idle.
    pub fn live_bytes(&self, processes: &[Process]) -> Vec<u64> {
        // Long enough for the probe to write a new figure.
        thread::sleep(Duration::from_secs(1));
        let read = |process: &Process| fs::read(self.0.path().join(process.0.to_string())).unwrap();
        processes
            .iter()
            .map(|process| u64::from_ne_bytes(read(process).try_into().unwrap()))
            .collect()
    }
}
