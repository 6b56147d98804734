//! One reply's way from text to pieces.

use std::sync::Arc;

use serde_json::Value;

use super::lexer::{Lexeme, Lexer};
use super::reasoning::{Split, Thinking};
use super::scanner::{Scanner, Segment};
use super::tool_call::Call;
use super::whitespace::Spacing;
use crate::text::reply::stop_filter::StopFilter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A whole call. `arguments` is the text of a JSON object.
    Call {
        name: String,
        arguments: String,
    },
}

/// Why a reply has ended. Only one that ended by itself has left its missing tags out for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    EndToken,
    StopString,
    Length,
}

/// Follows one reply. Whitespace that only sets its parts apart is dropped, and whatever fails to
/// be a call is content. The default takes all for content, as a plain completion needs.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    thinking: Option<Thinking>,
    stops: StopFilter,
    lexer: Lexer,
    /// `None` without tools.
    scanner: Option<Scanner>,
    spacing: Spacing,
}

impl ReplyParser {
    /// `prompt` is the rendered prompt, whose template may have opened the thinking. `tools` are
    /// OpenAI's tool objects; without any, no call is looked for.
    pub fn new(prompt: &str, tools: &[Value]) -> Self {
        let tools: Arc<[Value]> = tools.into();
        Self {
            scanner: (!tools.is_empty()).then(|| Scanner::new(tools.clone())),
            thinking: Some(Thinking::after(prompt, tools)),
            ..Self::default()
        }
    }

    /// They are sought in what follows the thinking.
    pub fn with_stops(self, strings: Arc<[String]>) -> Self {
        Self { stops: StopFilter::new(strings), ..self }
    }

    pub fn is_stopped(&self) -> bool {
        self.stops.is_stopped()
    }

    /// The pieces that `text` settles.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        let split = match &mut self.thinking {
            Some(thinking) => thinking.push(text),
            None => Split { answer: text.into(), ..Split::default() },
        };
        self.read(split)
    }

    /// What was held back, now that the reply has ended. A stop string outranks `ending`.
    pub fn finish(&mut self, ending: Ending) -> Vec<Piece> {
        let split = self.thinking.take().map(|mut thinking| thinking.finish(ending));
        let mut pieces = self.read(split.unwrap_or_default());
        let held = self.stops.finish();
        self.read_answer(&held, &mut pieces);
        let lexemes = self.lexer.finish();
        self.scan(&lexemes, &mut pieces);
        if let Some(mut scanner) = self.scanner.take() {
            let mut segments = Vec::new();
            scanner
                .finish(if self.is_stopped() { Ending::StopString } else { ending }, &mut segments);
            self.sort(segments, &mut pieces);
        }
        add_content(&mut pieces, self.spacing.finish());
        pieces
    }

    fn read(&mut self, Split { reasoning, calls, answer }: Split) -> Vec<Piece> {
        let reasoning = (!reasoning.is_empty()).then_some(Piece::Reasoning(reasoning));
        let mut pieces = reasoning.into_iter().chain(calls.into_iter().map(Piece::from)).collect();
        let certain = self.stops.push(&answer);
        self.read_answer(&certain, &mut pieces);
        pieces
    }

    fn read_answer(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        if self.scanner.is_none() {
            return add_content(pieces, text.into());
        }
        let lexemes = self.lexer.push(text);
        self.scan(&lexemes, pieces);
    }

    fn scan(&mut self, lexemes: &[Lexeme], pieces: &mut Vec<Piece>) {
        let mut segments = Vec::new();
        if let Some(scanner) = &mut self.scanner {
            lexemes.iter().for_each(|lexeme| scanner.read(lexeme, &mut segments));
        }
        self.sort(segments, pieces);
    }

    fn sort(&mut self, segments: Vec<Segment>, pieces: &mut Vec<Piece>) {
        for segment in segments {
            match segment {
                Segment::Text(text) => add_content(pieces, self.spacing.push(&text)),
                Segment::Markup(_, call) => {
                    self.spacing.pass_tag();
                    pieces.extend(call.map(Piece::from));
                }
            }
        }
    }
}

impl From<Call> for Piece {
    fn from(Call { name, arguments }: Call) -> Self {
        Self::Call { name, arguments }
    }
}

fn add_content(pieces: &mut Vec<Piece>, text: String) {
    match pieces.last_mut() {
        _ if text.is_empty() => {}
        Some(Piece::Content(last)) => last.push_str(&text),
        _ => pieces.push(Piece::Content(text)),
    }
}
