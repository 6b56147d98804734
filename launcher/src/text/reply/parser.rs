//! Splits one reply's text into reasoning, content and tool calls.

use std::sync::Arc;

use super::answer::AnswerParser;
use super::channels::ChannelParser;
use super::format::CallBody;
use super::reasoning::{ReasoningParser, ReasoningSplit};
use super::stop_filter::StopFilter;
use super::{ReplyStart, ReplySyntax};

/// No text in one is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyDelta {
    Reasoning(String),
    Content(String),
    /// Opens a call. The next delta is the start of its arguments.
    ToolCall {
        name: String,
    },
    /// More of the JSON text of the call that the last delta opened or added to. Together they are
    /// valid JSON unless `BrokenCall` follows.
    Arguments(String),
    /// The open call will never be whole, being malformed, ambiguous or cut off. All of its text
    /// follows as content.
    BrokenCall,
}

impl ReplyDelta {
    /// Joins it to the last delta, if that is of the same kind.
    pub fn add_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (_, Self::Reasoning(text) | Self::Content(text) | Self::Arguments(text))
                if text.is_empty() => {}
            (Some(Self::Reasoning(last)), Self::Reasoning(text))
            | (Some(Self::Content(last)), Self::Content(text))
            | (Some(Self::Arguments(last)), Self::Arguments(text)) => last.push_str(&text),
            (_, delta) => deltas.push(delta),
        }
    }
}

/// Why a reply ended. Missing closing tags are certain only after EOS: otherwise they might still
/// have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyEnd {
    Eos,
    StopString,
    Length,
}

/// A streaming parser for one reply. Whitespace that only separates its parts is dropped, and
/// anything that fails to parse as a call is content. The default treats everything as content, as
/// a plain completion needs.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    syntax: Option<Arc<ReplySyntax>>,
    reasoning_parser: Option<ReasoningParser>,
    stops: StopFilter,
    /// `None` without tools.
    answer_parser: Option<AnswerParser>,
    /// Takes the place of the other two, for a reply that is a series of messages.
    channel_parser: Option<ChannelParser>,
}

impl ReplyParser {
    pub fn new(syntax: ReplySyntax) -> Self {
        let syntax = Arc::new(syntax);
        if syntax.calls.body == CallBody::Message {
            let channel_parser = Some(ChannelParser::new(syntax.clone()));
            return Self { channel_parser, syntax: Some(syntax), ..Self::default() };
        }
        Self {
            reasoning_parser: Some(ReasoningParser::new(&syntax)),
            stops: StopFilter::default(),
            answer_parser: (!syntax.tools.is_empty()).then(|| AnswerParser::new(syntax.clone())),
            channel_parser: None,
            syntax: Some(syntax),
        }
    }

    /// Sets the stop strings, which apply only after the reasoning.
    pub fn with_stops(self, strings: Arc<[String]>) -> Self {
        Self { stops: StopFilter::new(strings), ..self }
    }

    pub fn matched_stop(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// Whether a stop string, or the only call that is allowed, has ended the reply.
    pub fn is_stopped(&self) -> bool {
        self.matched_stop().is_some()
            || self.answer_parser.as_ref().is_some_and(|it| it.is_done)
            || self.channel_parser.as_ref().is_some_and(|it| it.is_done)
    }

    /// Whether the reply is a chat's, and continues no text.
    pub(super) fn starts_message(&self) -> bool {
        let start = self.syntax.as_ref().map(|syntax| syntax.start);
        matches!(start, Some(ReplyStart::Fresh | ReplyStart::Reasoning))
    }

    pub(super) fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.syntax.iter().flat_map(|syntax| syntax.markers())
    }

    /// Returns the deltas that `text` makes final.
    pub fn push(&mut self, text: &str) -> Vec<ReplyDelta> {
        if let Some(channel_parser) = &mut self.channel_parser {
            return channel_parser.push(text, &mut self.stops);
        }
        let split = match &mut self.reasoning_parser {
            Some(reasoning_parser) => reasoning_parser.push(text),
            None => ReasoningSplit { answer: text.into(), ..ReasoningSplit::default() },
        };
        self.read(split)
    }

    /// Returns what was buffered, once the reply has ended. A matched stop string overrides
    /// `reason`.
    pub fn finish(&mut self, reason: ReplyEnd) -> Vec<ReplyDelta> {
        if let Some(mut channel_parser) = self.channel_parser.take() {
            return channel_parser.finish(reason, &mut self.stops);
        }
        let split = self
            .reasoning_parser
            .take()
            .map(|mut reasoning_parser| reasoning_parser.finish(reason));
        let mut deltas = self.read(split.unwrap_or_default());
        let held = self.stops.finish();
        self.read_answer(held, &mut deltas);
        let reason = if self.matched_stop().is_some() { ReplyEnd::StopString } else { reason };
        if let Some(mut answer_parser) = self.answer_parser.take() {
            answer_parser.finish(reason, &mut deltas);
        }
        deltas
    }

    fn read(
        &mut self,
        ReasoningSplit { reasoning, calls, answer }: ReasoningSplit,
    ) -> Vec<ReplyDelta> {
        let mut deltas = Vec::new();
        ReplyDelta::Reasoning(reasoning).add_to(&mut deltas);
        if let Some(answer_parser) = &mut self.answer_parser {
            calls.into_iter().for_each(|call| answer_parser.add_call(call, &mut deltas));
        }
        let certain = self.stops.push(&answer);
        self.read_answer(certain, &mut deltas);
        deltas
    }

    fn read_answer(&mut self, text: String, deltas: &mut Vec<ReplyDelta>) {
        match &mut self.answer_parser {
            Some(answer_parser) => answer_parser.push(&text, deltas),
            None => ReplyDelta::Content(text).add_to(deltas),
        }
    }
}
