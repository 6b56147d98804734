//! Splits a reply into its messages. A marker that no header follows is text.

use std::mem::take;

use super::header::{self, MessageKind};
use crate::text::reply::format::harmony::{CHANNEL, END, MESSAGE, START};
use crate::text::reply::json::JsonCursor;
use crate::text::reply::lexer::{Lexeme, Lexer, Tag};
use crate::text::reply::{Constraint, ReplyEnd, ReplyStart, ReplySyntax};

#[derive(Clone, Debug)]
pub(super) enum Piece {
    /// Ends the message before it.
    Start(MessageKind),
    Text(String),
}

/// Text that may turn out to lie between two messages.
#[derive(Clone, Debug, Default)]
struct Boundary {
    /// The marker that has ended the last message, if it had one.
    end: String,
    header: String,
}

#[derive(Clone, Debug)]
pub(super) struct MessageSplitter {
    constraint: Constraint,
    lexer: Lexer,
    /// Of the latest message.
    kind: MessageKind,
    /// Follows a call's arguments, whose strings may hold any marker.
    cursor: JsonCursor,
    boundary: Option<Boundary>,
    pieces: Vec<Piece>,
}

impl MessageSplitter {
    pub fn new(syntax: &ReplySyntax) -> Self {
        let kind = match syntax.start {
            ReplyStart::Reasoning | ReplyStart::MidReasoning => MessageKind::Reasoning,
            ReplyStart::Fresh | ReplyStart::MidAnswer => MessageKind::Content,
        };
        Self {
            constraint: syntax.constraint,
            lexer: Lexer::new(syntax),
            cursor: JsonCursor::default(),
            boundary: (syntax.start == ReplyStart::Fresh).then(Boundary::default),
            pieces: vec![Piece::Start(kind.clone())],
            kind,
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.lexer.push(text).iter().for_each(|lexeme| self.read(lexeme));
        take(&mut self.pieces)
    }

    /// A header that is cut off has no text of the reply's.
    pub fn finish(&mut self, reason: ReplyEnd) -> Vec<Piece> {
        self.lexer.finish().iter().for_each(|lexeme| self.read(lexeme));
        self.boundary.take_if(|Boundary { header, .. }| {
            let has_marker = header.contains(START) || header.contains(CHANNEL);
            header::is_empty(header) || (reason == ReplyEnd::Length && has_marker)
        });
        self.give_up_boundary();
        take(&mut self.pieces)
    }

    fn read(&mut self, lexeme: &Lexeme) {
        let is_end = lexeme.is(END) || lexeme.tag() == Some(Tag::ToolCallEnd);
        let has_header = self.boundary.as_ref().is_some_and(|it| !it.header.trim().is_empty());
        if has_header && (is_end || lexeme.is(START)) {
            self.give_up_boundary();
        }
        match &mut self.boundary {
            // The marker is doubled.
            Some(_) if is_end => {}
            Some(boundary) => {
                let kind = lexeme.is(MESSAGE).then(|| header::parse(&boundary.header));
                lexeme.append_to(&mut boundary.header);
                match kind {
                    Some(Some(kind)) => self.start(kind),
                    None if header::may_begin(&boundary.header) => {}
                    _ => self.give_up_boundary(),
                }
            }
            None => self.read_text(lexeme, is_end),
        }
    }

    fn read_text(&mut self, lexeme: &Lexeme, is_end: bool) {
        let mut text = String::new();
        lexeme.append_to(&mut text);
        let is_call = matches!(self.kind, MessageKind::Call(_));
        let may_be_boundary = match self.constraint {
            // Models leave a message's end out at times.
            Constraint::None => {
                (is_end || lexeme.is(START) || lexeme.is(CHANNEL)) && !self.cursor.is_in_string
            }
            // Only what ends a message in the grammar does so here.
            Constraint::TextThenCalls => lexeme.is(END) && !is_call,
            Constraint::JsonOrCalls => lexeme.is(END) && self.kind == MessageKind::Reasoning,
        };
        if !may_be_boundary {
            text.chars().filter(|_| is_call).for_each(|character| self.cursor.step(character));
            return self.pieces.push(Piece::Text(text));
        }
        if is_call {
            self.start(MessageKind::Content);
        }
        let (end, header) = if is_end { (text, String::new()) } else { (String::new(), text) };
        // Nothing that follows a call can continue it.
        self.boundary = Some(Boundary { end: if is_call { String::new() } else { end }, header });
    }

    fn start(&mut self, kind: MessageKind) {
        (self.boundary, self.cursor) = (None, JsonCursor::default());
        self.pieces.push(Piece::Start(kind.clone()));
        self.kind = kind;
    }

    fn give_up_boundary(&mut self) {
        self.pieces.extend(self.boundary.take().map(|it| Piece::Text(it.end + &it.header)));
    }
}
