//! Looks at a process from outside, and signals it.

use std::fs;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub u32);

/// What a leak would make grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub descriptors: usize,
    pub threads: usize,
    /// Resident and backed by no file: the heap, the stacks and shared segments.
    pub memory_bytes: u64,
}

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn signal(self, signal: i32) {
        // SAFETY: `kill` takes no pointers.
        unsafe { libc::kill(self.0 as libc::pid_t, signal) };
    }

    /// Sends SIGSTOP, and returns once every thread has stopped or gone.
    pub fn freeze(self) {
        self.signal(libc::SIGSTOP);
        let stands_still = |thread: &PathBuf| {
            let status = fs::read_to_string(thread.join("status")).unwrap_or_default();
            field(&status, "State").is_none_or(|state| state.starts_with(['T', 'Z', 'X']))
        };
        while !self.entries("task").iter().all(stands_still) {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// The value of a line of `/proc/PID/status`.
    pub fn status(self, name: &str) -> Option<String> {
        field(&self.read("status"), name).map(str::to_owned)
    }

    pub fn arguments(self) -> Vec<String> {
        self.read("cmdline").split_terminator('\0').map(String::from).collect()
    }

    /// As it started.
    pub fn variable(self, name: &str) -> Option<String> {
        let variables = self.read("environ");
        let value =
            variables.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        value.map(str::to_owned)
    }

    /// The paths of the files that it has open or mapped.
    pub fn files(self) -> Vec<PathBuf> {
        let open = self.entries("fd").into_iter().filter_map(|link| fs::read_link(link).ok());
        let maps = self.read("maps");
        open.chain(maps.lines().filter_map(|line| Some(line[line.find('/')?..].into()))).collect()
    }

    pub fn footprint(self) -> Footprint {
        let kib = |name| self.status(name)?.strip_suffix(" kB")?.parse::<u64>().ok();
        Footprint {
            descriptors: self.entries("fd").len(),
            threads: self.entries("task").len(),
            memory_bytes: ["RssAnon", "RssShmem"].into_iter().filter_map(kib).sum::<u64>() << 10,
        }
    }

    /// Of all its threads.
    pub fn cpu_time(self) -> Duration {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes one value through a valid pointer.
        let known = unsafe {
            libc::clock_getcpuclockid(self.0 as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        assert!(known, "{self:?} has gone");
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn read(self, file: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn entries(self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(format!("/proc/{}/{folder}", self.0));
        entries.into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// Polls every `interval`, and gives up after `limit`.
pub fn holds_within(
    limit: Duration,
    interval: Duration,
    mut condition: impl FnMut() -> bool,
) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(interval);
    }
    true
}
