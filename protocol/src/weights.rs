//! Where a model's weights come from. The launcher has checked the files; ranks only copy.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::description::{DType, TensorId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Weights {
    Checkpoint(Checkpoint),
    /// Drawn on the device, to time a shape.
    Random,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub files: Vec<PathBuf>,
    pub tensors: BTreeMap<TensorId, Location>,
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
