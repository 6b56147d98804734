//! Runs `crynux-launch` with a deadline, and checks that it leaves no process behind.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, process};

use serde_json::Value;

use crate::{Process, binaries, holds_within};

/// Far above any real run: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(600);
/// For ranks to notice that their launcher has gone.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
/// Inherited by the ranks, it tells one launch's processes from those of tests running beside it.
const MARKER: &str = "CRYNUX_TESTS_LAUNCH";

pub struct Launch {
    command: Command,
    stdin: Vec<u8>,
}

/// Dropping it kills whatever is left of the launch.
pub struct Running {
    command: Command,
    child: Child,
    id: String,
    stdout: File,
    stderr: File,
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
        Self::of(binaries::launcher()).arg(subcommand)
    }

    /// For a program that goes on to start the launcher or ranks, such as `unshare`.
    pub fn of(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.env_remove("CUDA_VISIBLE_DEVICES");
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
        Self::new("run").on_cpu(ranks)
    }

    pub fn exec_on_cpu(ranks: usize) -> Self {
        Self::new("exec").on_cpu(ranks)
    }

    pub fn on_cpu(self, ranks: usize) -> Self {
        self.args(["--device", "cpu", "--threads", "1"]).option("--ranks", ranks.to_string())
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn args(self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    pub fn option(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(name).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn within(mut self, folder: impl AsRef<Path>) -> Self {
        self.command.current_dir(folder);
        self
    }

    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    pub fn start(mut self) -> Running {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
        let id = format!("{}-{}", process::id(), LAUNCHES.fetch_add(1, Ordering::Relaxed));
        // Files, because a process left behind would hold a pipe open.
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(&self.stdin).unwrap();
        stdin.rewind().unwrap();
        self.command.env(MARKER, &id).stdin(stdin);
        self.command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());

        let mut command = self.command;
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Running { command, child, id, stdout, stderr }
    }

    /// Runs to the end. A hang, a panic or a process left behind fails the test.
    pub fn finish(self) -> Finished {
        self.start().finish()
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

impl Running {
    /// The process that was started.
    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    /// Every living process that it has led to.
    pub fn descendants(&self) -> Vec<Process> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Process));
        all.filter(|&process| process != self.process())
            .filter(|process| process.variable(MARKER).is_some_and(|id| id == self.id))
            .collect()
    }

    /// So far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&read(&self.stdout)).into_owned()
    }

    /// So far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&read(&self.stderr)).into_owned()
    }

    /// Fails the test if the launch ends first.
    #[track_caller]
    pub fn wait_until(&mut self, mut condition: impl FnMut(&Self) -> bool) {
        let mut held = false;
        holds_within(DEADLINE, POLL, || {
            let ended = self.child.try_wait().unwrap().is_some();
            held = condition(self);
            held || ended
        });
        assert!(held, "{:?} never got there:\n{}", self.command, self.stderr());
    }

    /// Waits for the end. A hang, a panic or a process left behind fails the test.
    pub fn finish(mut self) -> Finished {
        let ended = holds_within(DEADLINE, POLL, || self.child.try_wait().unwrap().is_some());
        assert!(ended, "{:?} hung:\n{}", self.command, self.stderr());
        let status = self.child.wait().unwrap();
        holds_within(GRACE, POLL, || self.descendants().is_empty());

        let (command, orphans) = (&self.command, self.descendants());
        let [stdout, stderr] = [&self.stdout, &self.stderr]
            .map(|file| String::from_utf8(read(file)).expect("the output is UTF-8"));
        assert!(orphans.is_empty(), "{command:?} left processes {orphans:?}:\n{stderr}");
        assert!(!stderr.contains("panicked at"), "{command:?} panicked:\n{stderr}");
        Finished { status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.descendants().into_iter().for_each(|process| process.signal(libc::SIGKILL));
    }
}

/// Leaves alone the position that it shares with the writers.
fn read(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}
