//! The types that the readers of all formats share.

#[derive(Clone, Debug)]
pub(super) struct ParsedCall {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// The part of a call that is certain, provided that the call turns out whole. Its arguments only
/// ever grow, and lack at least their last `}`.
pub(super) struct PartialCall<'a> {
    pub name: &'a str,
    pub arguments: &'a str,
}

/// What the first `length` bytes of a possible call turned out to be. The rest is parsed again.
pub(super) struct ParseOutcome {
    /// `None` is plain text.
    pub call: Option<ParsedCall>,
    pub length: usize,
}

impl ParseOutcome {
    pub fn text(length: usize) -> Self {
        Self { call: None, length }
    }
}
