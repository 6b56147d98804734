//! Splits the reasoning, between `<think>` and `</think>` or their like, off the front of a reply.

use std::mem::take;
use std::sync::Arc;

use super::lexer::{Lexeme, Lexer, Tag};
use super::scanner::{Segment, ToolCallScanner};
use super::tool_call::ParsedCall;
use super::whitespace::WhitespaceTrimmer;
use super::{ReplyEnd, ReplyStart, ReplySyntax};

#[derive(Clone, Copy, Debug, PartialEq)]
enum ReasoningState {
    /// Before anything but whitespace, where reasoning may still begin.
    Start,
    /// After `<think>`, with this many bytes of the label that follows it.
    Label(usize),
    /// Just after those.
    Opened,
    Inside,
    /// Just after `</think>`.
    Closed,
    Answer,
}

/// The output that a part of the reply has made final.
#[derive(Clone, Debug, Default)]
pub(super) struct ReasoningSplit {
    pub reasoning: String,
    /// The calls that a reply ends with, if it never closes its reasoning.
    pub calls: Vec<ParsedCall>,
    pub answer: String,
}

#[derive(Clone, Debug)]
pub(super) struct ReasoningParser {
    syntax: Arc<ReplySyntax>,
    state: ReasoningState,
    lexer: Lexer,
    scanner: ToolCallScanner,
    trimmer: WhitespaceTrimmer,
    after_line_break: bool,
    /// The whitespace at the start, or the text of `calls`.
    buffer: String,
    /// The calls that the reasoning so far ends with. If it continues or closes, they were only
    /// mentioned.
    calls: Vec<ParsedCall>,
    split: ReasoningSplit,
}

impl ReasoningParser {
    pub fn new(syntax: &Arc<ReplySyntax>) -> Self {
        let state = match syntax.start {
            ReplyStart::Fresh => ReasoningState::Start,
            ReplyStart::Reasoning => ReasoningState::Opened,
            ReplyStart::MidReasoning => ReasoningState::Inside,
            ReplyStart::MidAnswer => ReasoningState::Answer,
        };
        // A grammar leaves the reasoning free, so nothing in it may be taken for a call.
        let syntax = match syntax.is_constrained() {
            true => Arc::new(ReplySyntax { think: syntax.think, ..ReplySyntax::default() }),
            false => syntax.clone(),
        };
        let (lexer, scanner) = (Lexer::new(&syntax), ToolCallScanner::new(syntax.clone()));
        let (trimmer, after_line_break, buffer, calls, split) = Default::default();
        Self { syntax, state, lexer, scanner, trimmer, after_line_break, buffer, calls, split }
    }

    pub fn push(&mut self, text: &str) -> ReasoningSplit {
        if self.state == ReasoningState::Answer {
            return ReasoningSplit { answer: text.into(), ..ReasoningSplit::default() };
        }
        self.lexer.push(text).iter().for_each(|lexeme| self.read(lexeme));
        if self.state == ReasoningState::Answer {
            self.lexer.finish().iter().for_each(|lexeme| self.read(lexeme));
        }
        take(&mut self.split)
    }

    pub fn finish(&mut self, reason: ReplyEnd) -> ReasoningSplit {
        self.lexer.finish().iter().for_each(|lexeme| self.read(lexeme));
        if self.state == ReasoningState::Inside {
            self.finish_scanner(reason);
        }
        match self.state {
            ReasoningState::Start => self.split.answer += &take(&mut self.buffer),
            // A reply that was cut off might still have closed its reasoning.
            ReasoningState::Inside if reason == ReplyEnd::Eos && !self.calls.is_empty() => {
                self.split.calls = take(&mut self.calls);
            }
            ReasoningState::Inside => {
                self.push_reasoning("");
                self.split.reasoning += &self.trimmer.finish();
            }
            _ => {}
        }
        take(&mut self.split)
    }

    fn read(&mut self, lexeme: &Lexeme) {
        match (self.state, lexeme.tag()) {
            (ReasoningState::Start, _) if lexeme.is_space() => lexeme.append_to(&mut self.buffer),
            (ReasoningState::Opened | ReasoningState::Closed, _) if lexeme.is_space() => {}
            (ReasoningState::Start | ReasoningState::Opened, Some(Tag::Think)) => {
                self.buffer.clear();
                self.state = ReasoningState::Label(0);
            }
            (ReasoningState::Label(length), _) => self.read_label(length, lexeme),
            (ReasoningState::Closed, Some(Tag::ThinkEnd)) => {}
            (ReasoningState::Start | ReasoningState::Closed | ReasoningState::Answer, _) => {
                self.state = ReasoningState::Answer;
                self.split.answer += &take(&mut self.buffer);
                lexeme.append_to(&mut self.split.answer);
            }
            (ReasoningState::Opened | ReasoningState::Inside, _) => self.read_inside(lexeme),
        }
    }

    /// Models leave the label out at times, and what only begins like it is reasoning.
    fn read_label(&mut self, length: usize, lexeme: &Lexeme) {
        let (seen, rest) = self.syntax.think.label.trim_end().split_at(length);
        match *lexeme {
            Lexeme::Char(character) if rest.starts_with(character) => {
                self.state = ReasoningState::Label(length + character.len_utf8());
            }
            _ => {
                self.state = ReasoningState::Opened;
                let unread = if rest.is_empty() { "" } else { seen };
                unread.chars().for_each(|character| self.read(&Lexeme::Char(character)));
                self.read(lexeme);
            }
        }
    }

    fn read_inside(&mut self, lexeme: &Lexeme) {
        self.state = ReasoningState::Inside;
        let starts_line = self.after_line_break;
        self.after_line_break = matches!(lexeme, Lexeme::Char('\n'));
        // In the middle of an argument's line the tag is text, provided that the call is completed.
        let closes =
            lexeme.tag() == Some(Tag::ThinkEnd) && (starts_line || !self.scanner.is_in_value());
        let mut segments = Vec::new();
        if closes {
            self.scanner.finish(ReplyEnd::Length, &mut segments);
            segments.push(Segment::Text(self.syntax.think.close.into()));
        } else {
            self.scanner.read(lexeme, &mut segments);
        }
        self.route_segments(segments);
    }

    fn finish_scanner(&mut self, reason: ReplyEnd) {
        let mut segments = Vec::new();
        self.scanner.finish(reason, &mut segments);
        self.route_segments(segments);
    }

    fn route_segments(&mut self, segments: Vec<Segment>) {
        let mut after = String::new();
        for segment in segments {
            match segment {
                Segment::Text(text) | Segment::Markup(text, _)
                    if self.state != ReasoningState::Inside =>
                {
                    after += &text;
                }
                Segment::Markup(text, call) => {
                    self.buffer += &text;
                    self.calls.extend(call);
                }
                Segment::Text(text) if !self.calls.is_empty() && text.trim().is_empty() => {
                    self.buffer += &text;
                }
                Segment::Text(text) => match text.split_once(self.syntax.think.close) {
                    Some((last, rest)) => {
                        self.push_reasoning(last);
                        (self.state, after) = (ReasoningState::Closed, rest.into());
                    }
                    None => self.push_reasoning(&text),
                },
            }
        }
        if self.state != ReasoningState::Inside {
            let mut unread = Vec::new();
            self.scanner.finish(ReplyEnd::Length, &mut unread);
            after.extend(unread.into_iter().map(|(Segment::Text(it) | Segment::Markup(it, _))| it));
            Lexer::all(&after, &self.syntax).iter().for_each(|lexeme| self.read(lexeme));
        }
    }

    fn push_reasoning(&mut self, text: &str) {
        self.calls.clear();
        self.split.reasoning += &self.trimmer.push(&(take(&mut self.buffer) + text));
    }
}
