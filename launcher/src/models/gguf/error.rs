//! Why a GGUF file cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use crynux_protocol::weights::gguf::BlockType;

use crate::models::{FileProblem, Unsupported};

const AGAIN: &str = "download it again";

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {problem}", path.display())]
pub struct GgufError {
    path: PathBuf,
    problem: Box<Problem>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    File(#[from] FileProblem),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("it is not a GGUF file")]
    NotGguf,
    #[error("GGUF version {0} is not supported; versions 2 and 3 are")]
    Version(u32),
    #[error("it is big-endian, which is not supported")]
    BigEndian,
    #[error("its header is damaged ({0}); {AGAIN}")]
    Damaged(String),
    #[error("its header has more than {limit} {what}, which is the limit")]
    TooLarge { what: &'static str, limit: u64 },
    #[error(
        "it is part {found} of {of}, but its name makes it part {named} of {named_of}; the parts \
         of a split model must keep their names, such as NAME-00001-of-00003.gguf"
    )]
    WrongPart { found: i64, of: i64, named: usize, named_of: usize },
    #[error("its parts hold {actual} tensors, and should hold {expected}; {AGAIN}")]
    TensorCount { actual: usize, expected: i64 },
    #[error("the tensor {0} is missing")]
    MissingTensor(String),
    #[error(
        "the tensor {0} is not supported: this architecture has no use for it here; use a file \
         from llama.cpp's converter, which keeps any vision encoder apart"
    )]
    UnknownTensor(String),
    #[error("the tensor {name} has the shape {actual:?}, but the metadata implies {expected:?}")]
    Shape { name: String, actual: Vec<usize>, expected: Vec<usize> },
    #[error(
        "the tensor {name} is of the type {}, which is not supported; the types that run are {}",
        type_name(*id),
        BlockType::ALL.map(|known| format!("{known:?}")).join(", ")
    )]
    Type { name: String, id: u32 },
    #[error("the tensor {name} ends at byte {end}, but the file is truncated at {size}; {AGAIN}")]
    Truncated { name: String, end: u64, size: u64 },
    #[error("the tensor {name} {problem}; {AGAIN}")]
    BadTensor { name: String, problem: String },
}

impl GgufError {
    pub(super) fn at<E: Into<Problem>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |problem| Self { path: path.into(), problem: Box::new(problem.into()) }
    }
}

impl Problem {
    pub(super) fn bad_tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::BadTensor { name: name.into(), problem: problem.into() }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::File(error.into())
    }
}

/// The name of a ggml type that we do not run.
fn type_name(id: u32) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        40 => "NVFP4",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        _ => return format!("number {id}"),
    };
    name.into()
}
