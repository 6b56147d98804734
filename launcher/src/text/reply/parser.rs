//! Splits one reply's text into reasoning, content and tool calls.

use std::sync::Arc;

use serde_json::Value;

use super::lexer::{Lexeme, Lexer};
use super::reasoning::{ReasoningParser, ReasoningSplit};
use super::scanner::{Segment, ToolCallScanner};
use super::tool_call::ToolCall;
use super::whitespace::WhitespaceTrimmer;
use crate::text::reply::stop_filter::StopFilter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A whole call. `arguments` is the text of a JSON object.
    ToolCall {
        name: String,
        arguments: String,
    },
}

/// Why a reply ended. Missing closing tags are certain only after EOS: otherwise they might still
/// have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Eos,
    StopString,
    Length,
}

/// A streaming parser for one reply. Whitespace that only separates its parts is dropped, and
/// anything that fails to parse as a call is content. The default treats everything as content, as
/// a plain completion needs.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    reasoning_parser: Option<ReasoningParser>,
    stops: StopFilter,
    lexer: Lexer,
    /// `None` without tools.
    scanner: Option<ToolCallScanner>,
    trimmer: WhitespaceTrimmer,
    /// Whether the reply ends with its first call.
    pub is_single_call: bool,
}

impl ReplyParser {
    /// `prompt` is the rendered prompt, whose template may have opened `<think>`. `tools` are
    /// OpenAI's tool objects; without any, no call is looked for.
    pub fn new(prompt: &str, tools: &[Value]) -> Self {
        let tools: Arc<[Value]> = tools.into();
        Self {
            scanner: (!tools.is_empty()).then(|| ToolCallScanner::new(tools.clone())),
            reasoning_parser: Some(ReasoningParser::after(prompt, tools)),
            ..Self::default()
        }
    }

    /// Sets the stop strings, which apply only after the reasoning.
    pub fn with_stops(self, strings: Arc<[String]>) -> Self {
        Self { stops: StopFilter::new(strings), ..self }
    }

    pub fn matched_stop(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// Returns the deltas that `text` makes final.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        let split = match &mut self.reasoning_parser {
            Some(reasoning_parser) => reasoning_parser.push(text),
            None => ReasoningSplit { answer: text.into(), ..ReasoningSplit::default() },
        };
        self.read(split)
    }

    /// Returns what was buffered, once the reply has ended. A matched stop string overrides
    /// `reason`.
    pub fn finish(&mut self, reason: StopReason) -> Vec<Piece> {
        let split = self
            .reasoning_parser
            .take()
            .map(|mut reasoning_parser| reasoning_parser.finish(reason));
        let mut deltas = self.read(split.unwrap_or_default());
        let held = self.stops.finish();
        self.read_content(&held, &mut deltas);
        let lexemes = self.lexer.finish();
        self.scan(&lexemes, &mut deltas);
        if let Some(mut scanner) = self.scanner.take() {
            let mut segments = Vec::new();
            scanner.finish(
                if self.matched_stop().is_some() { StopReason::StopString } else { reason },
                &mut segments,
            );
            self.emit_segments(segments, &mut deltas);
        }
        add_content(&mut deltas, self.trimmer.finish());
        deltas
    }

    fn read(&mut self, ReasoningSplit { reasoning, calls, answer }: ReasoningSplit) -> Vec<Piece> {
        let reasoning = (!reasoning.is_empty()).then_some(Piece::Reasoning(reasoning));
        let mut deltas = reasoning.into_iter().chain(calls.into_iter().map(Piece::from)).collect();
        let certain = self.stops.push(&answer);
        self.read_content(&certain, &mut deltas);
        deltas
    }

    fn read_content(&mut self, text: &str, deltas: &mut Vec<Piece>) {
        if self.scanner.is_none() {
            return add_content(deltas, text.into());
        }
        let lexemes = self.lexer.push(text);
        self.scan(&lexemes, deltas);
    }

    fn scan(&mut self, lexemes: &[Lexeme], deltas: &mut Vec<Piece>) {
        let mut segments = Vec::new();
        if let Some(scanner) = &mut self.scanner {
            lexemes.iter().for_each(|lexeme| scanner.read(lexeme, &mut segments));
        }
        self.emit_segments(segments, deltas);
    }

    fn emit_segments(&mut self, segments: Vec<Segment>, deltas: &mut Vec<Piece>) {
        for segment in segments {
            match segment {
                Segment::Text(text) => add_content(deltas, self.trimmer.push(&text)),
                Segment::Markup(_, call) => {
                    self.trimmer.on_tag();
                    deltas.extend(call.map(Piece::from));
                }
            }
        }
    }
}

impl From<ToolCall> for Piece {
    fn from(ToolCall { name, arguments }: ToolCall) -> Self {
        Self::ToolCall { name, arguments }
    }
}

fn add_content(deltas: &mut Vec<Piece>, text: String) {
    match deltas.last_mut() {
        _ if text.is_empty() => {}
        Some(Piece::Content(last)) => last.push_str(&text),
        _ => deltas.push(Piece::Content(text)),
    }
}
