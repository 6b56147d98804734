//! The hub's two checksums: SHA-256 for large files, and Git's blob id for small ones.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

pub(super) const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Checksum<'a> {
    expected: &'a str,
    hasher: Box<dyn DynDigest>,
}

impl<'a> Checksum<'a> {
    /// `size` is the size of the whole file.
    pub fn new(expected: &'a str, size: u64) -> Self {
        let mut hasher: Box<dyn DynDigest> = Box::new(Sha256::default());
        if expected.len() == 40 {
            hasher = Box::new(Sha1::default());
            hasher.update(format!("blob {size}\0").as_bytes());
        }
        Self { expected, hasher }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    /// Hashes the whole file and returns its length. `progress` gets the bytes read so far.
    pub fn read(&mut self, file: &File, mut progress: impl FnMut(u64)) -> io::Result<u64> {
        let (mut length, mut buffer) = (0, vec![0; BUFFER_BYTES]);
        while let count @ 1.. = file.read_at(&mut buffer, length)? {
            self.update(&buffer[..count]);
            length += count as u64;
            progress(length);
        }
        Ok(length)
    }

    pub fn matches(self) -> bool {
        crate::util::digests::hex(&self.hasher.finalize()) == self.expected
    }
}
