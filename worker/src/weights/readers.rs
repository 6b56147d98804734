//! Opens a tensor's rows for decoding or quantising: from mapped files, or at random.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use crynux_protocol::description::{Format, TensorId};
use crynux_protocol::weights::{Checkpoint, StampedFile, Strided};
use crynux_quant::{QuantizedRows, Reader, Row, random};

use crate::error::{Error, Result};
use crate::sys::os::MappedFile;

/// All of a checkpoint's files, since a matrix's scales need not be in the file of its codes.
pub struct MappedFiles<'a>(Vec<(&'a StampedFile, File, MappedFile)>);

impl<'a> MappedFiles<'a> {
    pub fn open(files: &'a [StampedFile]) -> Result<Self> {
        let map = |stamped: &'a StampedFile| {
            let opened = File::open(&stamped.path).and_then(|file| {
                let mapped = MappedFile::new(&file)?;
                Ok((stamped, file, mapped))
            });
            opened.map_err(unreadable(stamped))
        };
        Ok(Self(files.iter().map(map).collect::<Result<_>>()?))
    }

    /// Lets `work` read the files, and fails if they are not the versions that were checked.
    pub fn read<T>(&self, work: impl FnOnce(&[&[u8]]) -> Result<T>) -> Result<T> {
        self.check()?;
        let result = work(&Vec::from_iter(self.0.iter().map(|(_, _, mapped)| mapped.bytes())));
        self.0.iter().for_each(|(_, _, mapped)| mapped.release_pages());
        self.check().and(result)
    }

    fn check(&self) -> Result<()> {
        let mut files = self.0.iter();
        files.try_for_each(|(stamped, file, _)| {
            stamped.check_opened(file).map_err(unreadable(stamped))
        })
    }
}

pub fn unreadable(file: &StampedFile) -> impl Fn(io::Error) -> Error {
    |error| Error::configuration(format!("cannot read {}: {error}", file.path.display()))
}

/// A matrix as a reader gives it, whichever way round it is described.
#[derive(Clone, Copy)]
pub struct Oriented {
    pub id: TensorId,
    pub outputs: usize,
    pub depth: usize,
    pub is_transposed: bool,
}

impl Oriented {
    pub fn open<'a>(self, checkpoint: &'a Checkpoint, files: &'a [&[u8]]) -> Result<Reader<'a>> {
        if let Some(encoding) = checkpoint.encoded.get(&self.id) {
            let reader = Reader::open(encoding, self.depth, files);
            return reader.map_err(|invalid| Error::configuration(invalid.0));
        }
        let location = checkpoint.tensors.get(&self.id);
        let &location =
            location.ok_or_else(|| Error::fault(format!("no file holds {:?}", self.id)))?;
        let strides = if self.is_transposed { [1, self.outputs] } else { [self.depth, 1] };
        Ok(Reader::of_floats(Strided { location, strides }, files))
    }

    /// Every rank that holds a row, now or after a restart, draws the same one.
    pub fn at_random(self, format: Format) -> Reader<'static> {
        let mut seed = DefaultHasher::new();
        self.id.hash(&mut seed);
        let order = format.is_permuted.then(|| (0..self.depth as u32).rev().collect());
        Reader::Quantized(Box::new(RandomRows { format, seed: seed.finish(), order }))
    }
}

struct RandomRows {
    format: Format,
    seed: u64,
    order: Option<Vec<u32>>,
}

impl QuantizedRows for RandomRows {
    fn format(&self) -> Format {
        self.format
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, row: usize, into: &mut Row) {
        random::fill(into, self.seed.wrapping_add(row as u64));
    }
}
