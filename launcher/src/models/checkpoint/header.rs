//! Reads the header of a safetensors file.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::Path;

use crynux_protocol::description::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::file::{self, FileProblem};

const LENGTH_BYTES: u64 = 8;
/// The format's own limit.
const HEADER_LIMIT: u64 = 100_000_000;

/// A file's tensors, by name.
pub type Header = BTreeMap<String, TensorInfo>;

pub struct TensorInfo {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The offset in bytes from the start of the file.
    pub offset: u64,
}

impl TensorInfo {
    pub fn supported_dtype(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F32 => Some(DType::Float32),
            Dtype::F16 => Some(DType::Float16),
            Dtype::BF16 => Some(DType::BFloat16),
            _ => None,
        }
    }
}

/// Reads the header, and checks that its tensors fill the rest of the file exactly.
pub fn read(path: &Path) -> Result<Header, FileProblem> {
    read_with_metadata(path).map(|(header, _)| header)
}

/// The header, and the file's `__metadata__`.
pub fn read_with_metadata(path: &Path) -> Result<(Header, HashMap<String, String>), FileProblem> {
    let mut file = file::open(path)?;
    let actual = file.metadata()?.len();
    let require =
        |bytes| if actual < bytes { Err(FileProblem::TruncatedHeader(actual)) } else { Ok(()) };

    require(LENGTH_BYTES)?;
    let mut length = [0; LENGTH_BYTES as usize];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > HEADER_LIMIT {
        return Err(FileProblem::Damaged("it does not begin with a header's length".into()));
    }
    let data_start = LENGTH_BYTES + length;
    require(data_start)?;
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;

    // Parsing checks that the tensors are contiguous, and that each is as long as its shape
    // implies.
    let metadata: Metadata =
        serde_json::from_slice(&json).map_err(|error| FileProblem::Damaged(error.to_string()))?;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if actual < expected {
        return Err(FileProblem::Truncated { actual, expected });
    }
    if actual > expected {
        return Err(FileProblem::Damaged(format!("it has {actual} bytes, not {expected}")));
    }
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        (name, TensorInfo { dtype: info.dtype, shape: info.shape.clone(), offset })
    });
    Ok((tensors.collect(), metadata.metadata().clone().unwrap_or_default()))
}
