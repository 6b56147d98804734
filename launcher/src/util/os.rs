//! Linux system calls.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

pub type Pid = libc::pid_t;

/// A bit for each of 1024 CPUs or nodes, as in the C library's `cpu_set_t`.
pub type Mask = [u64; 16];

/// Gives the child its own process group, has the kernel kill it when the spawning *thread* ends,
/// and leaves it no descriptor beyond the standard three and `keep`.
pub fn bind_to_this_thread(command: &mut Command, keep: Vec<RawFd>) {
    let parent = std::process::id() as Pid;
    let prepare = move || {
        // SAFETY: these calls touch no memory, and are safe between fork and exec.
        unsafe {
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0 {
                return Err(io::Error::last_os_error());
            }
            // The parent may have died before that took effect.
            if libc::getppid() != parent {
                libc::_exit(1);
            }
            // ipc-channel's accepted sockets are inheritable. Old kernels lack this call.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            if keep.iter().any(|&descriptor| libc::fcntl(descriptor, libc::F_SETFD, 0) != 0) {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.process_group(0).pre_exec(prepare) };
}

/// The CPUs that this process's first thread may run on. `None` if they do not fit the mask.
pub fn affinity() -> Option<Mask> {
    let (pid, mut mask) = (std::process::id() as Pid, Mask::default());
    // SAFETY: the call writes no more than the size given, and a `cpu_set_t` is such words.
    (unsafe { libc::sched_getaffinity(pid, size_of::<Mask>(), mask.as_mut_ptr().cast()) } == 0)
        .then_some(mask)
}

/// Confines the child to these CPUs. If the kernel refuses, it runs where it would have.
pub fn run_on(command: &mut Command, cpus: Mask) {
    let prepare = move || {
        // SAFETY: the call reads no more than the size given, and is safe between fork and exec.
        unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), cpus.as_ptr().cast()) };
        Ok(())
    };
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

pub fn signal_group(leader: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-leader, signal) };
}

/// Blocks until the child has exited. It stays a zombie, so that its number is not reused yet.
pub fn await_exit(pid: Pid) {
    while peek(libc::P_PID, pid, 0).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
    }
}

/// Some child that has exited and is not reaped yet.
pub fn any_zombie() -> Option<Pid> {
    peek(libc::P_ALL, 0, libc::WNOHANG).ok().filter(|&pid| pid != 0)
}

fn peek(kind: libc::idtype_t, pid: Pid, flags: i32) -> io::Result<Pid> {
    // SAFETY: zeros are a valid `siginfo_t`, and the call fills it in for an exited child.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(kind, pid as _, &mut info, libc::WEXITED | libc::WNOWAIT | flags) {
            0 => Ok(info.si_pid()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

pub fn reap(zombie: Pid) {
    // SAFETY: a null status pointer is allowed.
    unsafe { libc::waitpid(zombie, std::ptr::null_mut(), libc::WNOHANG) };
}

/// Waits until some of `pipes` have data or have closed, and says which.
pub fn await_readable<const N: usize>(
    pipes: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled =
        pipes.map(|pipe| libc::pollfd { fd: pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    let milliseconds = timeout.map_or(-1, |time| time.as_millis().try_into().unwrap_or(i32::MAX));
    // SAFETY: `polled` has `N` entries.
    match unsafe { libc::poll(polled.as_mut_ptr(), N as _, milliseconds) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(polled.map(|entry| entry.revents != 0)),
    }
}

pub fn unread_bytes(pipe: BorrowedFd<'_>) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut count) };
    count as u64
}

/// Ends the process without waiting for any other thread.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// A file in memory with no name in any folder, which ends with the last process that has it.
pub fn anonymous_file(label: &CStr) -> io::Result<File> {
    // SAFETY: `label` is a C string, and a new descriptor has no other owner.
    unsafe {
        match libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

pub fn free_bytes(folder: &CStr) -> Option<u64> {
    // SAFETY: `folder` is a C string, and zeros are a valid `statvfs` for the call to fill in.
    unsafe {
        let mut volume: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(folder.as_ptr(), &mut volume) == 0)
            .then(|| volume.f_bavail * volume.f_frsize)
    }
}

/// How many files this process may have open.
pub fn descriptor_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`. It fails only for a bad resource or pointer.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur
}

/// The value of a line of `/proc/PID/status`, such as `State`.
pub fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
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

/// Keeps glibc from holding on to freed memory. By default each thread may get an arena, and each
/// arena keeps room for the most that it has ever held.
pub fn return_freed_memory() {
    // SAFETY: `mallopt` takes no pointers, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}
