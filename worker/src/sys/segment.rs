//! Memory that several processes share, cut into mailboxes.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use super::os;
use crate::error::{Error, Result};

/// A file in memory, which other processes can open by its id while this is held. It has no name in
/// `/dev/shm`, so nothing remains of it however the ranks end.
pub struct SharedFile {
    pub id: String,
    _file: File,
}

impl SharedFile {
    pub fn create(label: &CStr, bytes: usize) -> Result<Self> {
        let create = || {
            let file = os::memfd(label)?;
            file.set_len(bytes as u64)?;
            // This is the process's number in the `/proc` that is mounted, unlike `getpid`.
            let process = std::fs::read_link("/proc/self")?;
            let (inode, descriptor) = (file.metadata()?.ino(), file.as_raw_fd());
            let id = format!("{inode} /proc/{}/fd/{descriptor}", process.display());
            Ok(Self { id, _file: file })
        };
        create().map_err(|error: io::Error| {
            Error::configuration(format!("cannot make shared memory: {error}"))
        })
    }

    pub fn open(id: &str) -> Result<File> {
        let (inode, path) = id.split_once(' ').unwrap_or_default();
        let open = || {
            let file = File::options().read(true).write(true).open(path)?;
            // Its owner may have moved on, and used the descriptor for something else.
            match file.metadata()?.ino().to_string() == inode {
                true => Ok(file),
                false => Err(io::Error::from(io::ErrorKind::NotFound)),
            }
        };
        open().map_err(|error| {
            Error::collective(format!("cannot open a peer's shared memory at {path}: {error}"))
        })
    }
}

/// The size of one chunk. Larger tensors are sent in several.
pub const CHUNK_BYTES: usize = 512 << 10;

/// A count that other processes can sleep on.
#[repr(C, align(64))]
pub struct Counter {
    pub value: AtomicU32,
    pub sleepers: AtomicU32,
}

#[repr(C, align(4096))]
pub struct Header {
    /// How many chunks the owner has written.
    pub posted: Counter,
    /// How many chunks have been read, where there is one reader.
    pub taken: Counter,
    /// The label of the collective that each of the two chunks belongs to.
    pub labels: [AtomicU64; 2],
}

const MAILBOX_BYTES: usize = size_of::<Header>() + 2 * CHUNK_BYTES;

/// Mailboxes of two chunks each. Pages are committed only when they are first used.
pub struct Segment {
    memory: MmapRaw,
}

impl Segment {
    pub fn map(file: &File, mailboxes: usize) -> io::Result<Self> {
        file.set_len((mailboxes * MAILBOX_BYTES) as u64)?;
        Ok(Self { memory: MmapRaw::map_raw(file)? })
    }

    pub fn header(&self, mailbox: usize) -> &Header {
        // SAFETY: the address is page-aligned and in bounds, and any bits are valid for atomics.
        unsafe { &*self.address(mailbox, 0, size_of::<Header>()).cast() }
    }

    /// Writes chunk `number` over the one two before it, which the caller knows to be read.
    pub fn write(&self, mailbox: usize, number: u32, bytes: &[u8]) {
        let chunk = self.chunk(mailbox, number, bytes.len());
        // SAFETY: the chunk is in bounds, and no reference to it exists in this process.
        unsafe { chunk.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Reads chunk `number`, which the caller knows to be posted.
    pub fn read(&self, mailbox: usize, number: u32, bytes: &mut [u8]) {
        let chunk = self.chunk(mailbox, number, bytes.len());
        // SAFETY: the chunk is in bounds, and `bytes` is not part of the segment.
        unsafe { chunk.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn chunk(&self, mailbox: usize, number: u32, size: usize) -> *mut u8 {
        assert!(size <= CHUNK_BYTES);
        self.address(mailbox, size_of::<Header>() + number as usize % 2 * CHUNK_BYTES, size)
    }

    fn address(&self, mailbox: usize, offset: usize, size: usize) -> *mut u8 {
        let start = mailbox * MAILBOX_BYTES + offset;
        assert!(start + size <= self.memory.len());
        self.memory.as_mut_ptr().wrapping_add(start)
    }
}
