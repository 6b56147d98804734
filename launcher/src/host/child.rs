//! Child processes that cannot outlive the launcher, and whose output is always drained.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::RawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use super::Exit;
use super::os::{self, Pid};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 64 << 10;
const LAST_LINES: usize = 3;
const LAST_LINE_CHARS: usize = 300;
/// A descendant that has left the process group may hold the pipes open for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Stdout,
    Stderr,
}

/// Every child that is not reaped yet. Only these numbers are ever signalled.
struct Registry {
    living: BTreeSet<Pid>,
    /// Children whose exit is still being attended to.
    watched: usize,
    closing: bool,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { living: BTreeSet::new(), watched: 0, closing: false });
static CHILD_ENDED: Condvar = Condvar::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Child(Pid);

impl Child {
    /// Starts `command`, with the descriptor `keep` left open in it. `on_line` gets its output
    /// line by line. `on_exit` runs last, and gets `None` if the launcher itself is ending.
    pub fn spawn(
        mut command: Command,
        keep: Option<RawFd>,
        on_line: impl Fn(Output, &[u8]) + Send + Sync + 'static,
        on_exit: impl FnOnce(Option<Exit>) + Send + 'static,
    ) -> io::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        os::bind_to_this_thread(&mut command, keep);
        let mut registry = lock(&REGISTRY);
        if registry.closing {
            return Err(io::Error::other("the launcher is ending"));
        }
        let kills_before = os::out_of_memory_kills();
        let mut process = spawn_from_lasting_thread(command)?;
        let pid = process.id() as Pid;
        registry.living.insert(pid);
        registry.watched += 1;
        drop(registry);

        let (draining, drained) = mpsc::channel::<()>();
        let drain = Arc::new(Drain { on_line, last_lines: Mutex::default() });
        drain.follow(process.stdout.take(), Output::Stdout, draining.clone());
        drain.follow(process.stderr.take(), Output::Stderr, draining);
        thread::spawn(move || {
            os::await_exit(pid);
            let mut registry = lock(&REGISTRY);
            // Whatever it started goes with it.
            os::signal_group(pid, libc::SIGKILL);
            let status = process.wait().unwrap_or_else(|_| ExitStatusExt::from_raw(libc::SIGKILL));
            registry.living.remove(&pid);
            let closing = registry.closing;
            drop(registry);

            let _ = drained.recv_timeout(DRAIN_TIMEOUT);
            let out_of_memory =
                status.signal() == Some(libc::SIGKILL) && os::out_of_memory_kills() > kills_before;
            let last_lines = lock(&drain.last_lines).drain(..).collect();
            on_exit((!closing).then_some(Exit { status, out_of_memory, last_lines }));
            lock(&REGISTRY).watched -= 1;
            CHILD_ENDED.notify_all();
        });
        Ok(Self(pid))
    }

    pub fn pid(&self) -> u32 {
        self.0 as u32
    }

    /// Asks its process group to end, even if it is stopped.
    pub fn terminate(&self) {
        self.signal(libc::SIGTERM);
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

    fn signal(&self, signal: i32) {
        let registry = lock(&REGISTRY);
        if registry.living.contains(&self.0) {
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

/// The parent-death signal fires when the spawning thread ends, so one that never does spawns all.
fn spawn_from_lasting_thread(command: Command) -> io::Result<std::process::Child> {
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

struct Drain<F> {
    on_line: F,
    last_lines: Mutex<VecDeque<String>>,
}

impl<F: Fn(Output, &[u8]) + Send + Sync + 'static> Drain<F> {
    /// `draining` is dropped at the end of the pipe.
    fn follow(
        self: &Arc<Self>,
        pipe: Option<impl Read + Send + 'static>,
        output: Output,
        draining: mpsc::Sender<()>,
    ) {
        let (Some(pipe), drain) = (pipe, self.clone()) else { return };
        thread::spawn(move || {
            let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
            while (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).unwrap_or(0) > 0 {
                let text = line.strip_suffix(b"\n").unwrap_or(&line);
                (drain.on_line)(output, text);
                drain.remember(String::from_utf8_lossy(text).trim());
                line.clear();
            }
            drop(draining);
        });
    }

    fn remember(&self, line: &str) {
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

/// Sends every child `signal`, lets no new one start, and waits at most `patience` for their end.
pub(super) fn end_all(signal: i32, patience: Duration) {
    let mut registry = lock(&REGISTRY);
    registry.closing = true;
    for &pid in &registry.living {
        os::signal_group(pid, signal);
        os::signal_group(pid, libc::SIGCONT);
    }
    drop(CHILD_ENDED.wait_timeout_while(registry, patience, |registry| registry.watched > 0));
}

/// Reaps the orphans that the first process of a container inherits.
pub(super) fn reap_adopted() {
    loop {
        let registry = lock(&REGISTRY);
        match os::any_zombie() {
            None => return,
            Some(pid) if !registry.living.contains(&pid) => os::reap(pid),
            // One of ours, which its own thread is about to reap, hides any others.
            Some(_) => {
                drop(registry);
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
