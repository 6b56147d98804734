//! Memory that several processes share, cut into mailboxes.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

/// What one letter holds. Larger tensors go in several.
pub const LETTER_BYTES: usize = 512 << 10;

/// A count that other processes can sleep on.
#[repr(C, align(64))]
pub struct Counter {
    pub value: AtomicU32,
    pub sleepers: AtomicU32,
}

#[repr(C, align(4096))]
pub struct Header {
    /// How many letters the owner has written.
    pub posted: Counter,
    /// How many letters have been read, where there is one reader.
    pub taken: Counter,
    /// What each of the two letters is part of.
    pub labels: [AtomicU64; 2],
}

const MAILBOX_BYTES: usize = size_of::<Header>() + 2 * LETTER_BYTES;

/// Mailboxes of two letters each. Pages are committed only when they are first used.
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

    /// Writes letter `number` over the one two before it, which the caller knows to be read.
    pub fn write(&self, mailbox: usize, number: u32, bytes: &[u8]) {
        let letter = self.letter(mailbox, number, bytes.len());
        // SAFETY: the letter is in bounds, and no reference to it exists in this process.
        unsafe { letter.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Reads letter `number`, which the caller knows to be posted.
    pub fn read(&self, mailbox: usize, number: u32, bytes: &mut [u8]) {
        let letter = self.letter(mailbox, number, bytes.len());
        // SAFETY: the letter is in bounds, and `bytes` is not part of the segment.
        unsafe { letter.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn letter(&self, mailbox: usize, number: u32, size: usize) -> *mut u8 {
        assert!(size <= LETTER_BYTES);
        self.address(mailbox, size_of::<Header>() + number as usize % 2 * LETTER_BYTES, size)
    }

    fn address(&self, mailbox: usize, offset: usize, size: usize) -> *mut u8 {
        let start = mailbox * MAILBOX_BYTES + offset;
        assert!(start + size <= self.memory.len());
        self.memory.as_mut_ptr().wrapping_add(start)
    }
}
