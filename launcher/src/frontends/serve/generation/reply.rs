//! A reply as a list of blocks: runs of reasoning, runs of text, and tool calls.

use super::TokenLogprobs;
use crate::text::reply::{FinishReason, ReplyDelta};

/// One choice's reply, as far as it has come.
#[derive(Default)]
pub struct Reply {
    pub blocks: Vec<Block>,
    /// Set if the request asked for them, and its response is not streamed.
    pub logprobs: Option<Vec<TokenLogprobs>>,
    pub finish_reason: Option<FinishReason>,
    calls: usize,
}

pub struct Block {
    pub kind: BlockKind,
    /// A call's is the JSON of its arguments.
    pub text: String,
    /// Set on a call whose arguments will never be whole. Its text follows as the next block.
    pub is_broken: bool,
}

#[derive(PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    /// `index` counts the reply's calls.
    Call {
        index: usize,
        name: String,
    },
}

/// Each names a block by its index. A block is closed before the next is opened.
#[derive(Debug, PartialEq)]
pub enum BlockEvent {
    Opened(usize),
    Extended(usize, String),
    Closed(usize),
}

impl BlockEvent {
    pub fn block(&self) -> usize {
        let (Self::Opened(index) | Self::Extended(index, _) | Self::Closed(index)) = self;
        *index
    }
}

impl Reply {
    pub fn push(&mut self, deltas: Vec<ReplyDelta>, end: Option<FinishReason>) -> Vec<BlockEvent> {
        let mut events = Vec::new();
        for delta in deltas {
            let (kind, text) = match delta {
                ReplyDelta::Reasoning(text) => (Some(BlockKind::Reasoning), text),
                ReplyDelta::Content(text) => (Some(BlockKind::Text), text),
                ReplyDelta::Arguments(text) => (None, text),
                ReplyDelta::BrokenCall => {
                    self.blocks.last_mut().into_iter().for_each(|call| call.is_broken = true);
                    continue;
                }
                ReplyDelta::ToolCall { name } => {
                    self.calls += 1;
                    (Some(BlockKind::Call { index: self.calls - 1, name }), String::new())
                }
            };
            let open = self.blocks.last().map(|block| &block.kind);
            if let Some(kind) = kind.filter(|kind| Some(kind) != open) {
                events.extend(self.last_index().map(BlockEvent::Closed));
                events.push(BlockEvent::Opened(self.blocks.len()));
                self.blocks.push(Block { kind, text: String::new(), is_broken: false });
            }
            if let Some(index) = self.last_index().filter(|_| !text.is_empty()) {
                self.blocks[index].text += &text;
                events.push(BlockEvent::Extended(index, text));
            }
        }
        if end.is_some() {
            events.extend(self.last_index().map(BlockEvent::Closed));
            self.finish_reason = end;
        }
        events
    }

    /// For a reply that is sent whole. A stream has sent their beginnings already.
    pub fn drop_broken_calls(&mut self) {
        self.blocks.retain(|block| !block.is_broken);
        self.blocks.dedup_by(|next, last| {
            let are_text = last.kind == BlockKind::Text && next.kind == BlockKind::Text;
            last.text.extend(are_text.then_some(next.text.as_str()));
            are_text
        });
    }

    /// The text of all blocks of one kind.
    pub fn joined(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|it| it.kind == *kind).map(|it| it.text.as_str()).collect()
    }

    fn last_index(&self) -> Option<usize> {
        self.blocks.len().checked_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use BlockEvent::*;
    use ReplyDelta::*;

    use super::*;

    #[test]
    fn a_block_ends_where_another_kind_or_another_call_starts() {
        let (mut reply, call) = (Reply::default(), || ToolCall { name: "f".into() });
        let mut events = reply.push(vec![Reasoning("a".into())], None);
        events.extend(reply.push(vec![Reasoning("b".into()), call(), call()], None));
        events.extend(reply.push(vec![Arguments("{}".into())], Some(FinishReason::ToolCalls)));
        let reasoning = [Opened(0), Extended(0, "a".into()), Extended(0, "b".into()), Closed(0)];
        assert_eq!(events[..4], reasoning);
        assert_eq!(
            events[4..],
            [Opened(1), Closed(1), Opened(2), Extended(2, "{}".into()), Closed(2)]
        );
        assert_eq!(reply.joined(&BlockKind::Reasoning), "ab");
    }
}
