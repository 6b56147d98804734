//! Shuts down on a signal, and reaps orphans when the launcher is a container's PID 1.

use std::io;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::child;
use crate::util::os;

/// How long children get to exit before SIGKILL. With `KILL_WAIT` it stays under five seconds.
pub const GRACE: Duration = Duration::from_secs(3);
const KILL_WAIT: Duration = Duration::from_secs(1);
/// `timeout` signals a process and then its group, which is one request and not two.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(100);

/// What to run on SIGTERM, and the exit code that follows it.
static DRAIN: OnceLock<(Box<dyn Fn() + Send + Sync>, i32)> = OnceLock::new();

static HOOKS: OnceLock<SignalHooks> = OnceLock::new();

/// What to run on SIGINT, in place of ending the process.
static ON_SIGINT: Mutex<Option<Handler>> = Mutex::new(None);

type Handler = Box<dyn Fn() + Send>;

pub struct SignalHooks {
    /// Runs just before the children get the signal.
    pub pass_on: fn(i32),
    pub before_exit: fn(),
}

/// From now on SIGTERM first runs `drain`, while the children live, and then exits with 0.
pub fn drain_on_sigterm(drain: impl Fn() + Send + Sync + 'static) {
    let _ = DRAIN.set((Box::new(drain), 0));
}

/// Like [`drain_on_sigterm`], but the exit code is still SIGTERM's.
pub fn linger_on_sigterm(wait: impl Fn() + Send + Sync + 'static) {
    let _ = DRAIN.set((Box::new(wait), 128 + SIGTERM));
}

/// Until the guard is dropped, SIGINT only runs `handler`. Children are in process groups of their
/// own, so a terminal's Ctrl-C does not reach them either.
pub fn intercept_sigint(handler: impl Fn() + Send + 'static) -> impl Drop {
    struct Guard;
    impl Drop for Guard {
        fn drop(&mut self) {
            *on_sigint() = None;
        }
    }
    *on_sigint() = Some(Box::new(handler));
    Guard
}

fn on_sigint() -> MutexGuard<'static, Option<Handler>> {
    ON_SIGINT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on SIGTERM, SIGINT and SIGHUP end every child and exit with 128 plus the signal's
/// number. A second one exits at once.
pub fn handle_signals(hooks: SignalHooks) -> io::Result<()> {
    let _ = HOOKS.set(hooks);
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    // `nohup` has asked for it to be ignored.
    if !os::is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    let is_init = std::process::id() == 1;
    if is_init {
        signals.add_signal(SIGCHLD)?;
    }
    std::thread::spawn(move || {
        let mut first: Option<(i32, Instant)> = None;
        // A shell that exec'd the launcher may have left it children that ended earlier.
        if is_init {
            child::reap_orphans();
        }
        for signal in &mut signals {
            if signal == SIGCHLD {
                child::reap_orphans();
            } else if let (SIGINT, None, Some(handler)) = (signal, first, &*on_sigint()) {
                handler();
            } else if let Some((earlier, at)) = first {
                if signal != earlier || at.elapsed() > DUPLICATE_WINDOW {
                    child::stop_all(Signal::KILL, Duration::ZERO);
                    os::exit_now(128 + signal);
                }
            } else {
                first = Some((signal, Instant::now()));
                std::thread::spawn(move || end_on(signal));
            }
        }
    });
    Ok(())
}

/// Ends the process as a first `signal` does. If one has come already, it waits for that end.
pub fn end_on(signal: i32) -> ! {
    static ENDING: Mutex<()> = Mutex::new(());
    let _only_one = ENDING.lock();
    let drain = DRAIN.get().filter(|_| signal == SIGTERM);
    drain.inspect(|(drain, _)| drain());
    HOOKS.get().inspect(|hooks| (hooks.pass_on)(signal));
    child::stop_all(Signal::from_named_raw(signal).unwrap_or(Signal::TERM), GRACE);
    child::stop_all(Signal::KILL, KILL_WAIT);
    HOOKS.get().inspect(|hooks| (hooks.before_exit)());
    os::exit_now(drain.map_or(128 + signal, |&(_, code)| code))
}
