//! How a process ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    #[serde(serialize_with = "write_status", deserialize_with = "read_status")]
    pub status: ExitStatus,
    /// Whether the kernel's count of OOM kills rose as the process was killed.
    pub out_of_memory: bool,
    /// The last lines that the process printed.
    pub last_lines: Vec<String>,
}

fn write_status<S: Serializer>(status: &ExitStatus, serializer: S) -> Result<S::Ok, S::Error> {
    status.into_raw().serialize(serializer)
}

fn read_status<'a, D: Deserializer<'a>>(deserializer: D) -> Result<ExitStatus, D::Error> {
    i32::deserialize(deserializer).map(ExitStatus::from_raw)
}

impl Exit {
    /// Whether a user or another program ended the process, so that its task is not to blame.
    pub fn was_killed_externally(&self) -> bool {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
        let sent = [SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
        !self.out_of_memory && self.status.signal().is_some_and(|signal| sent.contains(&signal))
    }

    /// The exit code as a shell would report it.
    pub fn code(&self) -> i32 {
        self.status.code().unwrap_or_else(|| 128 + self.status.signal().unwrap_or(0))
    }

    /// The process's last output as a suffix for a message, or nothing if it printed none.
    pub fn last_output(&self) -> String {
        match self.last_lines.as_slice() {
            [] => String::new(),
            lines => format!(" (its last output: {})", lines.join(" | ")),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(signal) = self.status.signal() else {
            return write!(f, "exited with code {}", self.code());
        };
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        if self.out_of_memory {
            f.write_str("was killed by the kernel for lack of host memory")
        } else if self.was_killed_externally() {
            write!(f, "was killed by {name}")
        } else {
            write!(f, "crashed with {name}")
        }
    }
}
