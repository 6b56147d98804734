//! What a step is made of under `invariant`: spans of positions, and the cache's blocks for them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::job::Token;
use crate::plan::Pool;
use crate::step::TaskId;

/// A block's index in its pool. It is the same on every rank of a group.
pub type BlockId = u32;

/// Consecutive positions of one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub task: TaskId,
    pub kind: SpanKind,
    pub positions: Range<usize>,
    /// The inputs of generated positions, as `[positions, rows]`. It is empty for a prompt, and
    /// for one position whose inputs every rank has just sampled.
    pub tokens: Vec<Token>,
    /// What the rows' block tables gain before the span runs.
    pub new_blocks: Vec<NewBlocks>,
    /// Whether its logits are kept for a [`crate::step::Work::Sample`], which then has its outputs.
    pub holds_logits: bool,
}

/// The kind alone decides a position's arithmetic, so a span's length changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpanKind {
    /// A chunk of a prompt of this length. It starts on a page, and runs in the task's first row.
    /// The last chunk samples every row's first token. If another ends within a page, the next
    /// computes that page again.
    Prompt {
        length: usize,
        /// About how many tokens at the start of a prompt would take as long. It sets the timeout.
        cost: usize,
    },
    /// Generated positions of every row, each of which samples the next token.
    Decode,
    /// The same, where the launcher has the outputs already, and so wants no logits or logprobs.
    Replay,
    /// The same as `Decode` for a task of one row, where every input but the first is a draft. A
    /// draft is *accepted* if it and those before it equal the tokens that were sampled for their
    /// positions. Outputs from the first other draft on mean nothing, and leave no trace: the
    /// task's next span starts at that draft's position.
    Verify,
}

/// Consecutive entries of one row's table for one pool. A row's state is entry 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewBlocks {
    pub row: usize,
    pub pool: Pool,
    pub first: usize,
    pub blocks: Vec<BlockId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockCopy {
    /// Whom the copy is for. Its target may be memory that the rank has yet to allocate.
    pub task: TaskId,
    pub pool: Pool,
    pub from: BlockId,
    pub to: BlockId,
}

impl Span {
    pub fn is_prompt(&self) -> bool {
        matches!(self.kind, SpanKind::Prompt { .. })
    }

    pub fn drafts(&self) -> &[Token] {
        if self.kind == SpanKind::Verify { &self.tokens[1..] } else { &[] }
    }

    /// How many of its positions sample, each of which gives an output.
    pub fn outputs(&self) -> usize {
        match self.kind {
            SpanKind::Prompt { length, .. } => usize::from(self.positions.end == length),
            SpanKind::Decode | SpanKind::Replay | SpanKind::Verify => self.positions.len(),
        }
    }
}
