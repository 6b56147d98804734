//! Linux system calls. They go through `rustix`, or through `libc` where `rustix` has no such call.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::fs::{self, MemfdFlags};
use rustix::io::{FdFlags, fcntl_setfd, ioctl_fionread, retry_on_intr};
use rustix::process::{self, Pid, Resource, Signal, WaitId, WaitIdOptions, WaitOptions};
use rustix::thread::{self, CpuSet};

/// Gives the child its own process group, has the kernel kill it when the spawning *thread* ends,
/// and leaves it no descriptor beyond the standard three and `keep`.
pub fn bind_to_this_thread(command: &mut Command, keep: Vec<RawFd>) {
    let parent = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before that took effect.
        if process::getppid() != Some(parent) {
            exit_now(1);
        }
        // ipc-channel's accepted sockets are inheritable. Old kernels lack this call.
        // SAFETY: the call touches no memory, and closes nothing before the exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        for &descriptor in &keep {
            // SAFETY: the caller keeps the descriptor open until the child has been spawned.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(descriptor) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.process_group(0).pre_exec(prepare) };
}

/// The CPUs that this process's main thread may run on. `None` if they do not fit a `CpuSet`.
pub fn affinity() -> Option<CpuSet> {
    thread::sched_getaffinity(Some(process::getpid())).ok()
}

/// Pins the child to these CPUs. If the kernel refuses, the child runs unpinned.
pub fn set_affinity(command: &mut Command, cpus: CpuSet) {
    let prepare = move || {
        let _ = thread::sched_setaffinity(None, &cpus);
        Ok(())
    };
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// A group that has already ended is not an error.
pub fn signal_group(leader: Pid, signal: Signal) {
    let _ = process::kill_process_group(leader, signal);
}

/// Blocks until the child has exited. It stays a zombie, so that its pid is not reused yet.
pub fn await_exit(pid: Pid) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ = retry_on_intr(|| process::waitid(WaitId::Pid(pid), options));
}

/// Finds a child that has exited, without reaping it. `rustix`'s `waitid` does not give the pid.
pub fn any_zombie() -> Option<Pid> {
    let options = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG;
    // SAFETY: zeros are a valid `siginfo_t`, and the call fills it in for an exited child.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (libc::waitid(libc::P_ALL, 0, &mut info, options) == 0).then(|| info.si_pid())
    };
    Pid::from_raw(pid?)
}

pub fn reap(zombie: Pid) {
    let _ = process::waitpid(Some(zombie), WaitOptions::NOHANG);
}

/// Waits until some of `pipes` have data or have closed, and says which.
pub fn await_readable<const N: usize>(
    pipes: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled = pipes.map(|pipe| PollFd::from_borrowed_fd(pipe, PollFlags::IN));
    let timeout = timeout.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
    event::poll(&mut polled, timeout.as_ref())?;
    Ok(polled.map(|pipe| !pipe.revents().is_empty()))
}

pub fn unread_bytes(pipe: BorrowedFd<'_>) -> u64 {
    ioctl_fionread(pipe).unwrap_or(0)
}

/// Ends the process without waiting for any other thread.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Creates a file in memory that has no path, and is freed with the last process that holds it.
pub fn memfd(label: &CStr) -> io::Result<File> {
    Ok(fs::memfd_create(label, MemfdFlags::CLOEXEC)?.into())
}

/// The space that this user may still use on the file system of `folder`.
pub fn free_bytes(folder: impl rustix::path::Arg) -> Option<u64> {
    fs::statvfs(folder).ok().map(|volume| volume.f_bavail * volume.f_frsize)
}

/// How many files this process may have open.
pub fn descriptor_limit() -> u64 {
    process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit on open files to `wanted`, or as near as the hard limit allows.
pub fn raise_descriptor_limit(wanted: u64) {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted.min(limit.maximum.unwrap_or(wanted)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
}

/// The value of a line of `/proc/PID/status`, such as `State`.
pub fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// How many processes of this memory cgroup, or else of the machine, the kernel has killed for
/// lack of memory.
pub fn out_of_memory_kills() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", path] => Some(format!("/sys/fs/cgroup{path}/memory.events")),
        [_, "memory", path] => Some(format!("/sys/fs/cgroup/memory{path}/memory.oom_control")),
        _ => None,
    });
    own.chain(["/proc/vmstat".to_owned()]).find_map(|path| {
        let counters = std::fs::read_to_string(path).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    })
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// A terminal's settings, such as whether it echoes.
pub struct TerminalMode(libc::termios);

impl TerminalMode {
    pub fn of(terminal: BorrowedFd<'_>) -> io::Result<Self> {
        // SAFETY: zeros are a valid `termios`, and the call only fills it in.
        let (status, mode) = unsafe {
            let mut mode: libc::termios = std::mem::zeroed();
            (libc::tcgetattr(terminal.as_raw_fd(), &mut mode), mode)
        };
        if status == 0 { Ok(Self(mode)) } else { Err(io::Error::last_os_error()) }
    }

    /// Does nothing in a background job, which the call would stop.
    pub fn restore(&self, terminal: BorrowedFd<'_>) -> bool {
        let terminal = terminal.as_raw_fd();
        // SAFETY: the calls only read their arguments.
        unsafe {
            libc::tcgetpgrp(terminal) == libc::getpgrp()
                && libc::tcsetattr(terminal, libc::TCSANOW, &self.0) == 0
        }
    }
}

/// Keeps glibc from holding on to freed memory. By default each thread may get an arena, and each
/// arena keeps room for the most that it has ever held.
pub fn return_freed_memory() {
    // SAFETY: `mallopt` takes no pointers, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}
