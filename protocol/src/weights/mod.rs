//! Where a model's weights come from. The launcher has checked the files; ranks only copy.

pub mod gguf;
pub mod quantized;

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::description::{DType, Format, TensorId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Weights {
    Checkpoint(Checkpoint),
    /// Random values made on the device, for benchmarks.
    Random,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub files: Vec<StampedFile>,
    /// The tensors that can be copied as they are.
    pub tensors: BTreeMap<TensorId, Location>,
    /// All the others.
    pub encoded: BTreeMap<TensorId, Encoding>,
}

/// How a tensor is stored whose rows must be decoded. A matrix's rows are always its outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Encoding {
    Gguf(gguf::GgufTensor),
    Quantized(quantized::QuantizedTensor),
    Strided(Strided),
}

impl Checkpoint {
    /// `None` for a tensor of floats.
    pub fn format_of(&self, id: TensorId) -> Option<Format> {
        match self.encoded.get(&id)? {
            Encoding::Gguf(tensor) => tensor.format(),
            Encoding::Quantized(matrix) => Some(matrix.format),
            Encoding::Strided(_) => None,
        }
    }
}

impl Weights {
    pub fn files(&self) -> &[StampedFile] {
        match self {
            Self::Checkpoint(checkpoint) => &checkpoint.files,
            Self::Random => &[],
        }
    }
}

/// Identifies a file's version, and changes whenever the file is written to or replaced. Unlike the
/// modification time, no program can set it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.size(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// One version of a file. Ranks load at different times, and must all read that version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StampedFile {
    pub path: PathBuf,
    stamp: Stamp,
}

impl StampedFile {
    /// Call it before anything is read from the file.
    pub fn now(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        Ok(Self { stamp: Stamp::from(&fs::metadata(&path)?), path })
    }

    /// Whether the path still leads to this version.
    pub fn check(&self) -> io::Result<()> {
        self.compare(&fs::metadata(&self.path)?)
    }

    /// Whether all that has been read from `opened` so far was of this version.
    pub fn check_opened(&self, opened: &File) -> io::Result<()> {
        self.compare(&opened.metadata()?)
    }

    fn compare(&self, file: &Metadata) -> io::Result<()> {
        match Stamp::from(file) == self.stamp {
            true => Ok(()),
            false => Err(io::Error::other(
                "it has changed since the model was opened (a new owner, mode or hard link counts too)",
            )),
        }
    }
}

/// Where a tensor lies, row-major and little-endian, in the shape that the description gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// An index into [`Checkpoint::files`].
    pub file: usize,
    /// Bytes from the start of the file.
    pub offset: u64,
    pub dtype: DType,
}

/// Floats that are stored transposed, or whose rows alternate with another tensor's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strided {
    /// That of the first.
    pub location: Location,
    /// The elements between neighbouring rows, and between neighbouring columns.
    pub strides: [usize; 2],
}
