//! Kills the processes that the delegate leaves behind.
//!
//! When its socket drops, stock kills the process that runs tasks and waits for it. That process's
//! tensor-parallel ranks are told nothing, and keep their cards.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use super::DelegateError;

const KILL_TIMEOUT: Duration = Duration::from_secs(30);

struct Member {
    pid: u32,
    parent: u32,
}

/// Kills the members of `leader`'s process group that no longer descend from it, and waits until
/// they have freed their memory.
pub fn kill_orphans(leader: u32) -> Result<(), DelegateError> {
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        let members = members(leader);
        let is_member = |pid| members.iter().any(|member| member.pid == pid);
        let orphans = members.iter().filter(|it| it.pid != leader && !is_member(it.parent));
        let orphans: Vec<_> = orphans.map(|orphan| orphan.pid).collect();
        let Some(&first) = orphans.first() else { return Ok(()) };
        orphans.into_iter().for_each(kill);
        if Instant::now() > deadline {
            return Err(DelegateError::StillRunning(first));
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn members(group: u32) -> Vec<Member> {
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let [state, parent, its_group, ..] = fields[..] else { return None };
        // A zombie's files stay open until its last thread has ended.
        let is_gone = state == "Z" && fields.get(17) == Some(&"1");
        (its_group.parse() == Ok(group) && !is_gone)
            .then_some(Member { pid, parent: parent.parse().ok()? })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}

fn kill(pid: u32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid as libc::pid_t, libc::SIGKILL) };
}
