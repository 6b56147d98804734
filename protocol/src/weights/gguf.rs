//! Where a tensor of a GGUF file lies, and how the conversion to GGUF changed it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GgufTensor {}
