//! Runs `crynux-launch` with a deadline, and checks that it leaves no process behind.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use serde_json::Value;

use crate::binaries;

/// Far above any real run: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(600);
/// For ranks to notice that their launcher has gone.
const GRACE: Duration = Duration::from_secs(10);
/// Inherited by the ranks, it tells one launch's processes from those of tests running beside it.
const MARKER: &str = "CRYNUX_TESTS_LAUNCH";

pub struct Launch {
    command: Command,
    stdin: Vec<u8>,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Launch {
    /// Of the developer's own settings, only those about the model cache apply.
    pub fn new(subcommand: &str) -> Self {
        let mut command = Command::new(binaries::launcher());
        command.arg(subcommand).env_remove("CUDA_VISIBLE_DEVICES");
        for (variable, _) in env::vars_os() {
            let option = variable.to_str().and_then(|name| name.strip_prefix("CRYNUX_LAUNCH_"));
            if option.is_some_and(|option| !matches!(option, "CACHE_DIR" | "OFFLINE")) {
                command.env_remove(variable);
            }
        }
        Self { command, stdin: Vec::new() }
    }

    /// `run` on CPU ranks of one thread each, since float32 bits depend on the thread count.
    pub fn run_on_cpu(ranks: usize) -> Self {
        let launch = Self::new("run").option("--device", "cpu").option("--threads", "1");
        launch.option("--ranks", ranks.to_string())
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn option(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(name).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    /// Runs to the end. A hang, a panic or a process left behind fails the test.
    pub fn finish(mut self) -> Finished {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
        let id = format!("{}-{}", process::id(), LAUNCHES.fetch_add(1, Ordering::Relaxed));
        // Files, because a process left behind would hold a pipe open.
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(&self.stdin).unwrap();
        stdin.rewind().unwrap();
        self.command.env(MARKER, &id).stdin(stdin);
        self.command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());

        let command = &mut self.command;
        let status = wait(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")));
        let orphans = end_orphans(&id);
        let (stdout, stderr) = (read(stdout), read(stderr));
        let status = status.unwrap_or_else(|| panic!("{command:?} hung:\n{stderr}"));
        assert!(orphans.is_empty(), "{command:?} left processes {orphans:?}:\n{stderr}");
        assert!(!stderr.contains("panicked at"), "{command:?} panicked:\n{stderr}");
        Finished { status, stdout, stderr }
    }

    /// Returns stdout.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let Finished { status, stdout, stderr } = self.finish();
        assert!(status.success(), "{status}:\n{stderr}");
        stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let stdout = self.arg("--json").succeeds();
        serde_json::from_str(&stdout).unwrap_or_else(|error| panic!("{error}:\n{stdout}"))
    }

    /// Expects no result and exactly one error, which mentions every cause in any letter case.
    #[track_caller]
    pub fn fails_with(self, causes: &[&str]) {
        let Finished { status, stdout, stderr } = self.finish();
        assert!(status.code().is_some_and(|code| code != 0), "{status}:\n{stderr}");
        assert_eq!(stdout, "", "a failure printed a result");
        let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        let [error] = errors[..] else { panic!("expected one error:\n{stderr}") };
        for cause in causes {
            assert!(
                error.to_lowercase().contains(&cause.to_lowercase()),
                "no {cause:?} in {error}"
            );
        }
    }
}

fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

/// `None` if the child had to be killed.
fn wait(mut child: Child) -> Option<ExitStatus> {
    let ended = holds_within(DEADLINE, || child.try_wait().unwrap().is_some());
    if !ended {
        child.kill().unwrap();
    }
    let status = child.wait().unwrap();
    ended.then_some(status)
}

/// Kills and returns the processes of a launch that outlive it.
fn end_orphans(id: &str) -> Vec<libc::pid_t> {
    let mut orphans = Vec::new();
    holds_within(GRACE, || {
        orphans = processes_of(id);
        orphans.is_empty()
    });
    for &pid in &orphans {
        // SAFETY: `kill` takes no pointers.
        unsafe { libc::kill(pid, libc::SIGKILL) };
    }
    orphans
}

fn processes_of(id: &str) -> Vec<libc::pid_t> {
    let marker = format!("{MARKER}={id}");
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|variable| variable == marker.as_bytes())
    })
    .collect()
}

fn read(mut file: File) -> String {
    let mut text = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut text).expect("the output is UTF-8");
    text
}
