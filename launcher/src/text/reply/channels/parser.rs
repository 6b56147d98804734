//! Turns messages into reasoning, content and calls. As in every format, a call gets its last `}`
//! only once it is known to be whole.

use std::mem::take;
use std::sync::Arc;

use super::header::MessageKind;
use super::splitter::{MessageSplitter, Piece};
use crate::text::reply::format::harmony::{CHANNEL, call_header};
use crate::text::reply::json::{JsonCursor, is_arguments};
use crate::text::reply::stop_filter::StopFilter;
use crate::text::reply::{ReplyDelta, ReplyEnd, ReplySyntax};

#[derive(Clone, Debug)]
pub(in crate::text::reply) struct ChannelParser {
    syntax: Arc<ReplySyntax>,
    splitter: MessageSplitter,
    is_reasoning: bool,
    call: Option<OpenCall>,
    reasoning: Paragraphs,
    content: Paragraphs,
    deltas: Vec<ReplyDelta>,
    /// Whether the one call that was allowed is whole.
    pub is_done: bool,
}

/// Puts an empty line between the texts of two messages.
#[derive(Clone, Debug, Default)]
struct Paragraphs {
    has_text: bool,
    needs_gap: bool,
}

#[derive(Clone, Debug, Default)]
struct OpenCall {
    name: String,
    /// All of the message's text.
    text: String,
    cursor: JsonCursor,
    /// What has been sent of the arguments.
    json: String,
    is_closed: bool,
    /// Whether the text has anything beside one object.
    is_broken: bool,
}

impl ChannelParser {
    pub fn new(syntax: Arc<ReplySyntax>) -> Self {
        let (is_reasoning, call, reasoning, content, deltas, is_done) = Default::default();
        let splitter = MessageSplitter::new(&syntax);
        Self { syntax, splitter, is_reasoning, call, reasoning, content, deltas, is_done }
    }

    pub fn push(&mut self, text: &str, stops: &mut StopFilter) -> Vec<ReplyDelta> {
        self.splitter.push(text).into_iter().for_each(|piece| self.read(piece, stops));
        take(&mut self.deltas)
    }

    pub fn finish(&mut self, reason: ReplyEnd, stops: &mut StopFilter) -> Vec<ReplyDelta> {
        self.splitter.finish(reason).into_iter().for_each(|piece| self.read(piece, stops));
        let reason = if stops.matched().is_some() { ReplyEnd::StopString } else { reason };
        self.end_message(reason, stops);
        take(&mut self.deltas)
    }

    fn read(&mut self, piece: Piece, stops: &mut StopFilter) {
        match piece {
            _ if self.is_done || stops.matched().is_some() => {}
            Piece::Text(text) if self.is_reasoning => {
                ReplyDelta::Reasoning(self.reasoning.push(text)).add_to(&mut self.deltas);
            }
            Piece::Text(text) => self.read_answer(stops.push(&text)),
            Piece::Start(kind) => {
                self.end_message(ReplyEnd::Eos, stops);
                self.is_reasoning = kind == MessageKind::Reasoning;
                if let MessageKind::Call(name) = kind {
                    match self.syntax.tools.is_empty() {
                        true => self.add_content([CHANNEL, &call_header(&name)].concat()),
                        false => self.call = Some(OpenCall { name, ..OpenCall::default() }),
                    }
                }
            }
        }
    }

    fn read_answer(&mut self, text: String) {
        match &mut self.call {
            Some(call) => call.push(&text, &mut self.deltas),
            None => self.add_content(text),
        }
    }

    fn add_content(&mut self, text: String) {
        ReplyDelta::Content(self.content.push(text)).add_to(&mut self.deltas);
    }

    fn end_message(&mut self, reason: ReplyEnd, stops: &mut StopFilter) {
        self.read_answer(stops.finish());
        if let Some(mut call) = self.call.take() {
            if call.text.trim().is_empty() && reason == ReplyEnd::Eos {
                call.push("{}", &mut self.deltas);
            }
            let is_whole = call.is_closed
                && !call.is_broken
                && (self.syntax.is_constrained()
                    || (reason != ReplyEnd::Length && is_arguments(&format!("{}}}", call.json))));
            if is_whole {
                ReplyDelta::Arguments("}".into()).add_to(&mut self.deltas);
                self.is_done = self.syntax.is_single_call;
            } else {
                self.deltas.extend((!call.json.is_empty()).then_some(ReplyDelta::BrokenCall));
                self.add_content([CHANNEL, &call_header(&call.name), &call.text].concat());
            }
        }
        for paragraphs in [&mut self.reasoning, &mut self.content] {
            paragraphs.needs_gap = paragraphs.has_text;
        }
    }
}

impl Paragraphs {
    fn push(&mut self, text: String) -> String {
        if text.is_empty() {
            return text;
        }
        self.has_text = true;
        if take(&mut self.needs_gap) { format!("\n\n{text}") } else { text }
    }
}

impl OpenCall {
    fn push(&mut self, text: &str, deltas: &mut Vec<ReplyDelta>) {
        self.text += text;
        let sent = self.json.len();
        for character in text.chars() {
            let is_outside = self.is_closed || self.json.is_empty();
            match character {
                _ if self.is_broken || (is_outside && character.is_whitespace()) => {}
                _ if self.is_closed || (is_outside && character != '{') => self.is_broken = true,
                '}' if self.cursor.objects == 1 && !self.cursor.is_in_string => {
                    self.is_closed = true;
                }
                _ => self.cursor.copy(character, &mut self.json),
            }
        }
        if sent == 0 && !self.json.is_empty() {
            deltas.push(ReplyDelta::ToolCall { name: self.name.clone() });
        }
        ReplyDelta::Arguments(self.json[sent..].into()).add_to(deltas);
    }
}
