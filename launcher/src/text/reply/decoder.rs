//! Turns one row's tokens into text, reasoning and tool calls, whether or not it is streamed.

use std::sync::Arc;

use crynux_protocol::job::Token;

use super::{IncrementalDetokenizer, ReplyDelta, ReplyEnd, ReplyParser};
use crate::text::prompt::{DecoderKind, Tokenizer, TokenizerError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Eos,
    StopString(String),
    /// It ended of itself or at a stop string, after a whole call.
    ToolCalls,
    Length,
}

pub struct ReplyDecoder {
    eos_tokens: Vec<Token>,
    /// `None` once the reply has ended.
    text: Option<IncrementalDetokenizer>,
    parser: ReplyParser,
    /// How many calls are whole, or still open.
    calls: usize,
    /// A SentencePiece vocabulary puts a space before a reply's first word.
    drops_space: bool,
    characters: usize,
    finish_reason: Option<FinishReason>,
}

impl ReplyDecoder {
    /// Without a parser everything is content, as a plain completion needs.
    pub fn new(
        tokenizer: &Tokenizer,
        eos_tokens: &[Token],
        parser: Option<ReplyParser>,
        stops: Arc<[String]>,
    ) -> Self {
        let parser = parser.unwrap_or_default().with_stops(stops);
        Self {
            eos_tokens: eos_tokens.into(),
            text: Some(IncrementalDetokenizer::verbatim(tokenizer).keeping(parser.markers())),
            calls: 0,
            drops_space: parser.starts_message()
                && tokenizer.decoder_kind() == DecoderKind::SentencePiece,
            parser,
            characters: 0,
            finish_reason: None,
        }
    }

    /// `None` until the reply has ended.
    pub fn finish_reason(&self) -> Option<&FinishReason> {
        self.finish_reason.as_ref()
    }

    /// How many characters have been decoded.
    pub fn characters(&self) -> usize {
        self.characters
    }

    /// A reply that has ended ignores further tokens.
    pub fn push(&mut self, token: Token) -> Result<Vec<ReplyDelta>, TokenizerError> {
        let mut deltas = Vec::new();
        let Some(stream) = &mut self.text else { return Ok(deltas) };
        if self.eos_tokens.contains(&token) {
            return self.end(deltas, ReplyEnd::Eos);
        }
        let text = stream.push(token)?;
        self.parse(&text, &mut deltas);
        match self.parser.is_stopped() {
            true => self.end(deltas, ReplyEnd::StopString),
            false => Ok(deltas),
        }
    }

    /// Ends the reply because no more tokens will come.
    pub fn finish(&mut self) -> Result<Vec<ReplyDelta>, TokenizerError> {
        self.end(Vec::new(), ReplyEnd::Length)
    }

    fn end(
        &mut self,
        mut deltas: Vec<ReplyDelta>,
        ending: ReplyEnd,
    ) -> Result<Vec<ReplyDelta>, TokenizerError> {
        let Some(stream) = self.text.take() else { return Ok(deltas) };
        self.parse(&stream.finish()?, &mut deltas);
        let rest = self.parser.finish(ending);
        self.add_deltas(rest, &mut deltas);
        self.finish_reason = Some(match self.parser.matched_stop() {
            None if ending == ReplyEnd::Length => FinishReason::Length,
            _ if self.calls > 0 => FinishReason::ToolCalls,
            Some(string) => FinishReason::StopString(string.into()),
            None => FinishReason::Eos,
        });
        Ok(deltas)
    }

    fn parse(&mut self, mut text: &str, deltas: &mut Vec<ReplyDelta>) {
        if !text.is_empty() && std::mem::take(&mut self.drops_space) {
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.characters += text.chars().count();
        let new = self.parser.push(text);
        self.add_deltas(new, deltas);
    }

    fn add_deltas(&mut self, new: Vec<ReplyDelta>, deltas: &mut Vec<ReplyDelta>) {
        for delta in &new {
            match delta {
                ReplyDelta::ToolCall { .. } => self.calls += 1,
                ReplyDelta::BrokenCall => self.calls -= 1,
                _ => {}
            }
        }
        deltas.extend(new);
    }
}
