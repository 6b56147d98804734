//! Why sampling parameters and a model's generation config make no job.

use std::path::PathBuf;

/// No message quotes a request's text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GenerationError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("{key} in the model's {file} is malformed")]
    Malformed { key: String, file: &'static str },
    #[error("{name} must be {expected}, not {value}")]
    OutOfRange { name: &'static str, expected: String, value: String },
    #[error("num_return_sequences above 1 needs do_sample or num_beams")]
    SeveralGreedySequences,
    #[error("num_return_sequences is {sequences}, which is more than the {beams} of num_beams")]
    MoreSequencesThanBeams { sequences: usize, beams: usize },
    #[error("{0} is not supported")]
    Unsupported(String),
}
