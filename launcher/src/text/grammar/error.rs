//! Why a schema or a grammar cannot be used.

/// It can be cloned, since every request gets the same error about a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrammarError {
    /// `at` is a JSON pointer into the schema.
    #[error("the schema's `{keyword}` at {at} {problem}")]
    Keyword { keyword: String, at: String, problem: String },
    #[error("the schema is over the limit of {limit} {unit}")]
    TooLarge { limit: usize, unit: &'static str },
    #[error("the schema cannot be enforced: {0}")]
    Invalid(String),
    #[error("this model's answers cannot be constrained: {0}")]
    Model(String),
}
