//! The errors that end a task.

use crynux_protocol::description::ImageMismatch;

use crate::ranks::supervisor::HaltReason;

/// Why a task has no result. No message quotes the task's text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    #[error("a task needs at least one sequence and one new token")]
    NothingToGenerate,
    #[error("token {token} is outside the model's vocabulary of {vocab}; check its tokenizer")]
    UnknownToken { token: u32, vocab: usize },
    #[error("logit_bias names token {token}, and the model's vocabulary has {vocab}")]
    UnknownBiasToken { token: u32, vocab: usize },
    #[error("logit_bias or stop_token_ids leaves no token that could come next")]
    AllTokensBanned,
    #[error("the answer cannot follow its schema or grammar: {0}")]
    Grammar(String),
    #[error(transparent)]
    Images(#[from] ImageMismatch),
    #[error("the images cannot be decoded: {0}")]
    ImageDecoding(String),
    #[error("the prompt has {tokens} tokens, which is past the context of {context}")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("the task needs a KV cache of {tokens} tokens, and there is room for {capacity}")]
    OverCapacity { tokens: usize, capacity: usize },
    #[error(
        "the KV cache was full after {tokens} new tokens in each of {rows} sequences; ask for \
         fewer sequences or new tokens"
    )]
    CacheFull { rows: usize, tokens: usize },
    #[error("the task has {rows} sequences, and there is room for the state of {capacity}")]
    TooManyStates { rows: usize, capacity: usize },
    #[error(
        "num_beams above 1 is not supported under invariant numerics; use --numerics reference"
    )]
    InvariantBeams,
    #[error("{beams} beams cannot be searched in a vocabulary of {vocab}; lower num_beams")]
    TooManyBeams { beams: usize, vocab: usize },
    #[error("the ranks ended a beam search with hypotheses that do not match its steps")]
    InvalidBeams,
    #[error("the engine's queue is full, with {0} tasks; try again later")]
    QueueFull(usize),
    #[error("the next token's probabilities are not finite; check the temperature and the dtype")]
    NotFinite,
    #[error("the image is not finite; check the weights, the guidance and the dtype")]
    ImageNotFinite,
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    #[error("a rank crashed twice while running this task: {0}")]
    RepeatedCrash(String),
    #[error(
        "the replay after a fault gave a different token at step {0}, so neither can be trusted"
    )]
    Diverged(usize),
    #[error("{0}")]
    Refused(String),
    /// The model must be opened again before it can be loaded.
    #[error("{0}")]
    FilesChanged(String),
    #[error("{0}")]
    MachineLost(String),
    /// The engine will run no further task.
    #[error(transparent)]
    Halted(#[from] HaltReason),
    #[error("the engine has stopped")]
    Stopped,
}
