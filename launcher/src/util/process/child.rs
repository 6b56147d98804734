//! Child processes that cannot outlive the launcher, and whose output is always drained.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use signal_hook::consts::SIGKILL;

use super::out_of_memory::OomKills;
use super::{Exit, lines};
use crate::util::os;

const LAST_LINES: usize = 3;
const LAST_LINE_CHARS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Stdout,
    Stderr,
}

/// Every child that is not reaped yet. Only these pids are ever signalled.
struct Registry {
    unreaped: Vec<Pid>,
    /// How many children's `on_exit` has not returned yet.
    watched: usize,
    shutting_down: bool,
    oom_kills: OomKills,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    unreaped: Vec::new(),
    watched: 0,
    shutting_down: false,
    oom_kills: OomKills::new(),
});
static CHILD_ENDED: Condvar = Condvar::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Child(Pid);

impl Child {
    /// Starts `command`, with the descriptors `keep` left open in it. `on_line` gets its output
    /// line by line, endings included; a line that is very long or slow comes in pieces. `on_exit`
    /// runs last, and gets `None` if the launcher itself is ending.
    pub fn spawn(
        mut command: Command,
        keep: &[RawFd],
        on_line: impl Fn(Output, &[u8]) + Send + Sync + 'static,
        on_exit: impl FnOnce(Option<Exit>) + Send + 'static,
    ) -> io::Result<Self> {
        crate::util::secrets::withhold_secrets(&mut command);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        os::bind_to_this_thread(&mut command, keep.to_vec());
        let (ended, running) = io::pipe()?;
        let mut registry = lock(&REGISTRY);
        if registry.shutting_down {
            drop(registry);
            // A signal is ending the launcher, and an error would race it for the exit code.
            loop {
                thread::park();
            }
        }
        let kills_before = os::out_of_memory_kills().unwrap_or(0);
        let mut process = spawn_on_spawner_thread(command)?;
        let pid = Pid::from_child(&process);
        registry.unreaped.push(pid);
        registry.watched += 1;
        drop(registry);

        let reader = Arc::new(OutputReader { on_line, ended, last_lines: Mutex::default() });
        let threads = [
            process.stdout.take().map(|pipe| reader.spawn_thread(pipe, Output::Stdout)),
            process.stderr.take().map(|pipe| reader.spawn_thread(pipe, Output::Stderr)),
        ];
        thread::spawn(move || {
            os::await_exit(pid);
            let mut registry = lock(&REGISTRY);
            // Kill whatever the child left running in its process group.
            os::signal_group(pid, Signal::KILL);
            let status = process.wait().unwrap_or_else(|_| ExitStatusExt::from_raw(SIGKILL));
            registry.unreaped.retain(|&other| other != pid);
            let shutting_down = registry.shutting_down;
            let out_of_memory = status.signal() == Some(SIGKILL)
                && os::out_of_memory_kills()
                    .is_some_and(|kills| registry.oom_kills.claim(kills_before, kills));
            drop(registry);

            drop(running);
            threads.into_iter().flatten().for_each(|thread| drop(thread.join()));
            let last_lines = lock(&reader.last_lines).drain(..).collect();
            on_exit((!shutting_down).then_some(Exit { status, out_of_memory, last_lines }));
            lock(&REGISTRY).watched -= 1;
            CHILD_ENDED.notify_all();
        });
        Ok(Self(pid))
    }

    pub fn pid(&self) -> u32 {
        self.0.as_raw_pid() as u32
    }

    /// Sends the process group SIGTERM, and SIGCONT in case it is stopped.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn await_exit(&self, deadline: Instant) {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let is_unreaped = |registry: &mut Registry| registry.unreaped.contains(&self.0);
        drop(CHILD_ENDED.wait_timeout_while(lock(&REGISTRY), timeout, is_unreaped));
    }

    fn signal(&self, signal: Signal) {
        let registry = lock(&REGISTRY);
        if registry.unreaped.contains(&self.0) {
            os::signal_group(self.0, signal);
        }
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(&self) -> bool {
        os::status_field(self.0, "State").is_some_and(|state| state.starts_with(['T', 't']))
    }

    pub fn peak_resident_bytes(&self) -> Option<u64> {
        Some(os::status_field(self.0, "VmHWM")?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
    }
}

/// The parent-death signal fires when the spawning thread ends, so every child is spawned on one
/// thread that never ends.
fn spawn_on_spawner_thread(command: Command) -> io::Result<std::process::Child> {
    type Request = (Command, mpsc::Sender<io::Result<std::process::Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (spawner, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        spawner
    });
    let (reply, spawned) = mpsc::channel();
    let _ = SPAWNER.send((command, reply));
    spawned.recv().map_err(io::Error::other)?
}

struct OutputReader<F> {
    on_line: F,
    /// This pipe closes when the child has exited.
    ended: PipeReader,
    last_lines: Mutex<VecDeque<String>>,
}

impl<F: Fn(Output, &[u8]) + Send + Sync + 'static> OutputReader<F> {
    fn spawn_thread(
        self: &Arc<Self>,
        pipe: impl Read + AsFd + Send + 'static,
        output: Output,
    ) -> JoinHandle<()> {
        let reader = self.clone();
        thread::spawn(move || {
            lines::read_lines(pipe, reader.ended.as_fd(), |line| {
                (reader.on_line)(output, line);
                reader.keep_last_line(String::from_utf8_lossy(line).trim());
            });
        })
    }

    fn keep_last_line(&self, line: &str) {
        if line.is_empty() || line.starts_with("DEBUG ") {
            return;
        }
        let mut last_lines = lock(&self.last_lines);
        if last_lines.len() == LAST_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line.chars().take(LAST_LINE_CHARS).collect());
    }
}

/// Sends every child `signal`, lets no new one start, and waits at most `timeout` for them to exit.
pub(super) fn stop_all(signal: Signal, timeout: Duration) {
    let mut registry = lock(&REGISTRY);
    registry.shutting_down = true;
    for &pid in &registry.unreaped {
        os::signal_group(pid, signal);
        os::signal_group(pid, Signal::CONT);
    }
    drop(CHILD_ENDED.wait_timeout_while(registry, timeout, |registry| registry.watched > 0));
}

/// Reaps the orphans that the first process of a container inherits.
pub(super) fn reap_orphans() {
    loop {
        let registry = lock(&REGISTRY);
        match os::any_zombie() {
            None => return,
            Some(pid) if !registry.unreaped.contains(&pid) => os::reap(pid),
            // One of our children hides any other zombie until its own thread reaps it.
            Some(_) => {
                drop(registry);
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_child_outlives_the_thread_that_asked_for_it() {
        let (exits, exited) = mpsc::channel();
        let spawning_thread = thread::spawn(move || {
            let mut command = Command::new("sleep");
            command.arg("600");
            let child = Child::spawn(command, &[], |_, _| {}, move |exit| drop(exits.send(exit)));
            (child.unwrap(), Path::new("/proc/thread-self").canonicalize().unwrap())
        });
        let (child, spawning_thread) = spawning_thread.join().unwrap();
        // The kernel sends the parent-death signal before it forgets the thread.
        while spawning_thread.exists() {
            thread::yield_now();
        }
        child.terminate();
        assert_eq!(exited.recv().unwrap().unwrap().status.signal(), Some(Signal::TERM.as_raw()));
    }
}
