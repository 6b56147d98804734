//! Linux system calls, through `rustix` wherever it has them.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::{Mmap, MmapOptions};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::thread::futex;

/// Without `PRIVATE`, a futex works between processes that map the same memory.
const ACROSS_PROCESSES: futex::Flags = futex::Flags::empty();

/// Ends the process without running destructors, which may wait on a stuck card.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Opens a descriptor that the launcher left open for this process.
pub fn inherited_file(descriptor: RawFd) -> io::Result<File> {
    if descriptor < 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: the launcher left it open and nothing here closes it. It is only duplicated, which
    // fails cleanly for a number that is not open.
    let inherited = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Ok(fcntl_dupfd_cloexec(inherited, 0)?.into())
}

/// A file in memory with no name in any folder, which ends with the last process that has it.
pub fn memfd(label: &CStr) -> io::Result<File> {
    Ok(memfd_create(label, MemfdFlags::CLOEXEC)?.into())
}

/// Maps part of a file for reading, with its pages already faulted in.
pub fn map_range(file: &File, bytes: Range<u64>) -> io::Result<Mmap> {
    // Touching a page past the end would be a SIGBUS and not an error.
    if file.metadata()?.len() < bytes.end {
        return Err(file_has_shrunk());
    }
    let mut options = MmapOptions::new();
    options.offset(bytes.start).len((bytes.end - bytes.start) as usize).populate();
    // SAFETY: the mapping is only copied from, and the copy is dropped if the file has changed.
    unsafe { options.map(file) }
}

/// A whole file, whose pages are read when they are touched.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is only read, and what was read is dropped if the file has changed.
        unsafe { Mmap::map(file) }.map(Self)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Stops the pages that were touched from counting as this process's memory.
    pub fn release_pages(&self) {
        // SAFETY: the mapping is of a file and never written, so its pages come back unchanged.
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

pub fn file_has_shrunk() -> io::Error {
    io::Error::other("it has become shorter since it was checked")
}

/// Sleeps while `word` holds `value`, for at most `timeout`. It may return early.
pub fn futex_wait(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout =
        futex::Timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    let _ = futex::wait(word, ACROSS_PROCESSES, value, Some(&timeout));
}

pub fn futex_wake_all(word: &AtomicU32) {
    // The kernel reads the count as a signed number.
    let _ = futex::wake(word, ACROSS_PROCESSES, i32::MAX as u32);
}

/// Gives the heap's unused pages back to the system. glibc would keep them for this process.
pub fn trim_heap() {
    // SAFETY: it only touches memory that has been freed.
    unsafe { libc::malloc_trim(0) };
}
