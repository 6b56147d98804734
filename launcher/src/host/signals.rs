//! Ending on a signal, and the duties of a container's first process.

use std::io;
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM};
use signal_hook::iterator::Signals;

use super::{child, os};

/// With the wait after the kill, this stays under five seconds.
const GRACE: Duration = Duration::from_secs(3);
const KILL_WAIT: Duration = Duration::from_secs(1);

/// From now on SIGTERM, SIGINT and SIGHUP end every child, run `before_exit` and exit with 128
/// plus the signal's number. A second one exits at once.
pub fn handle_signals(before_exit: fn()) -> io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    // `nohup` has asked for it to be ignored.
    if !os::is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    if std::process::id() == 1 {
        signals.add_signal(SIGCHLD)?;
    }
    std::thread::spawn(move || {
        let mut ending = false;
        for signal in &mut signals {
            if signal == SIGCHLD {
                child::reap_adopted();
            } else if std::mem::replace(&mut ending, true) {
                child::end_all(SIGKILL, Duration::ZERO);
                os::exit_now(128 + signal);
            } else {
                std::thread::spawn(move || {
                    child::end_all(signal, GRACE);
                    child::end_all(SIGKILL, KILL_WAIT);
                    before_exit();
                    os::exit_now(128 + signal);
                });
            }
        }
    });
    Ok(())
}
