//! Turns what follows the reasoning into content and calls, whose arguments stream.
//!
//! What has been streamed cannot be taken back. So a call gets its last `}` only once it is known
//! to be whole, and the arguments of one that is broken or cut off are never valid JSON.

use std::sync::Arc;

use super::lexer::{Lexeme, Lexer};
use super::scanner::{Segment, ToolCallScanner};
use super::tool_call::ParsedCall;
use super::whitespace::WhitespaceTrimmer;
use super::{ReplyDelta, ReplyEnd, ReplySyntax};

#[derive(Clone, Debug)]
pub(super) struct AnswerParser {
    lexer: Lexer,
    scanner: ToolCallScanner,
    trimmer: WhitespaceTrimmer,
    /// What has been sent of the open call.
    sent: Option<ParsedCall>,
    is_single_call: bool,
    /// Whether the one call that was allowed is whole.
    pub is_done: bool,
}

impl AnswerParser {
    pub fn new(syntax: Arc<ReplySyntax>) -> Self {
        Self {
            lexer: Lexer::new(&syntax),
            is_single_call: syntax.is_single_call,
            scanner: ToolCallScanner::new(syntax),
            trimmer: WhitespaceTrimmer::default(),
            sent: None,
            is_done: false,
        }
    }

    pub fn push(&mut self, text: &str, deltas: &mut Vec<ReplyDelta>) {
        self.lexer.push(text).iter().for_each(|lexeme| self.read(lexeme, deltas));
    }

    pub fn finish(&mut self, reason: ReplyEnd, deltas: &mut Vec<ReplyDelta>) {
        let mut segments = Vec::new();
        self.lexer.finish().iter().for_each(|lexeme| self.scanner.read(lexeme, &mut segments));
        self.scanner.finish(reason, &mut segments);
        segments.into_iter().for_each(|segment| self.add_segment(segment, deltas));
        if !self.is_done {
            ReplyDelta::Content(self.trimmer.finish()).add_to(deltas);
        }
    }

    /// Adds a call that came whole, or completes the open one.
    pub fn add_call(&mut self, call: ParsedCall, deltas: &mut Vec<ReplyDelta>) {
        self.add_segment(Segment::Markup(String::new(), Some(call)), deltas);
    }

    fn read(&mut self, lexeme: &Lexeme, deltas: &mut Vec<ReplyDelta>) {
        let mut segments = Vec::new();
        self.scanner.read(lexeme, &mut segments);
        segments.into_iter().for_each(|segment| self.add_segment(segment, deltas));
        let Some(call) = self.scanner.partial_call().filter(|_| !self.is_done) else { return };
        let sent = self.sent.get_or_insert_with(|| {
            deltas.push(ReplyDelta::ToolCall { name: call.name.into() });
            ParsedCall { name: call.name.into(), arguments: String::new() }
        });
        let new = &call.arguments[sent.arguments.len()..];
        sent.arguments += new;
        ReplyDelta::Arguments(new.into()).add_to(deltas);
    }

    fn add_segment(&mut self, segment: Segment, deltas: &mut Vec<ReplyDelta>) {
        if self.is_done {
            return;
        }
        match (segment, self.sent.take()) {
            (Segment::Markup(_, call), None) => {
                self.trimmer.on_tag();
                if let Some(ParsedCall { name, arguments }) = call {
                    self.is_done = self.is_single_call;
                    deltas
                        .extend([ReplyDelta::ToolCall { name }, ReplyDelta::Arguments(arguments)]);
                }
            }
            (Segment::Markup(_, Some(call)), Some(sent))
                if call.name == sent.name && call.arguments.starts_with(&sent.arguments) =>
            {
                self.trimmer.on_tag();
                self.is_done = self.is_single_call;
                ReplyDelta::Arguments(call.arguments[sent.arguments.len()..].into()).add_to(deltas);
            }
            (Segment::Text(text) | Segment::Markup(text, _), sent) => {
                deltas.extend(sent.map(|_| ReplyDelta::BrokenCall));
                ReplyDelta::Content(self.trimmer.push(&text)).add_to(deltas);
            }
        }
    }
}
