//! Linux system calls.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::{Mmap, MmapOptions};

/// Ends the process without running destructors, which may wait on a stuck card.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Opens a descriptor that the launcher left open for this process.
pub fn inherited_file(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: duplicating touches no memory, and fails for a descriptor that is not open.
    owned(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) })
}

/// A file in memory with no name in any folder, which ends with the last process that has it.
pub fn anonymous_file(label: &CStr) -> io::Result<File> {
    // SAFETY: `label` is a C string.
    owned(unsafe { libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC) })
}

fn owned(new_descriptor: RawFd) -> io::Result<File> {
    if new_descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(new_descriptor) })
}

/// Maps part of a file for reading, with its pages already faulted in.
pub fn map_range(file: &File, bytes: Range<u64>) -> io::Result<Mmap> {
    // Touching a page past the end would be a SIGBUS and not an error.
    if file.metadata()?.len() < bytes.end {
        return Err(io::Error::other("it has become shorter since it was checked"));
    }
    let mut options = MmapOptions::new();
    options.offset(bytes.start).len((bytes.end - bytes.start) as usize).populate();
    // SAFETY: the mapping is only copied from, and the copy is dropped if the file has changed.
    unsafe { options.map(file) }
}

/// Sleeps while `word` holds `value`, for at most `timeout`. It may return early.
pub fn futex_wait(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are valid for the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &timeout) };
}

pub fn futex_wake_all(word: &AtomicU32) {
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Gives the heap's unused pages back to the system. glibc would keep them for this process.
pub fn trim_heap() {
    // SAFETY: it only touches memory that has been freed.
    unsafe { libc::malloc_trim(0) };
}
