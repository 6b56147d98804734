//! Turns one row's tokens into text, reasoning and tool calls, whether or not it is streamed.

use std::sync::Arc;

use crynux_protocol::job::Token;

use super::{IncrementalDetokenizer, Piece, ReplyParser, StopReason};
use crate::text::prompt::{DecoderKind, TokenByteDecoder, Tokenizer, TokenizerError};

/// Some tokenizers mark these tags as special, so that decoding would drop them.
const TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

/// No text in one is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyDelta {
    Reasoning(String),
    Content(String),
    /// Opens a call.
    ToolCall {
        name: String,
    },
    /// More of the JSON text of the call that the last delta opened or added to.
    Arguments(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Eos,
    StopString(String),
    /// It ended of itself or at a stop string, after a call.
    ToolCalls,
    Length,
}

pub struct ReplyDecoder {
    tokenizer: Tokenizer,
    byte_decoder: TokenByteDecoder,
    eos_tokens: Vec<Token>,
    /// `None` once the reply has ended.
    text: Option<IncrementalDetokenizer>,
    parser: ReplyParser,
    is_chat: bool,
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
        let is_chat = parser.is_some();
        Self {
            tokenizer: tokenizer.clone(),
            byte_decoder: tokenizer.byte_decoder(),
            eos_tokens: eos_tokens.into(),
            text: Some(IncrementalDetokenizer::verbatim(tokenizer)),
            parser: parser.unwrap_or_default().with_stops(stops),
            is_chat,
            calls: 0,
            drops_space: is_chat && tokenizer.decoder_kind() == DecoderKind::SentencePiece,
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
            return self.end(deltas, StopReason::Eos);
        }
        let mut text = stream.push(token)?;
        if self.is_chat && self.tokenizer.non_special_piece(token).is_none() {
            let name = self.byte_decoder.bytes(token);
            text.extend(TAGS.into_iter().find(|tag| tag.as_bytes() == name));
        }
        self.parse(&text, &mut deltas);
        match self.parser.matched_stop().is_some() || self.has_all_calls() {
            true => self.end(deltas, StopReason::StopString),
            false => Ok(deltas),
        }
    }

    /// Ends the reply because no more tokens will come.
    pub fn finish(&mut self) -> Result<Vec<ReplyDelta>, TokenizerError> {
        self.end(Vec::new(), StopReason::Length)
    }

    fn has_all_calls(&self) -> bool {
        self.parser.is_single_call && self.calls > 0
    }

    fn end(
        &mut self,
        mut deltas: Vec<ReplyDelta>,
        ending: StopReason,
    ) -> Result<Vec<ReplyDelta>, TokenizerError> {
        let Some(stream) = self.text.take() else { return Ok(deltas) };
        self.parse(&stream.finish()?, &mut deltas);
        let rest = self.parser.finish(ending);
        self.add_pieces(rest, &mut deltas);
        self.finish_reason = Some(match self.parser.matched_stop() {
            None if ending == StopReason::Length => FinishReason::Length,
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
        let pieces = self.parser.push(text);
        self.add_pieces(pieces, deltas);
    }

    fn add_pieces(&mut self, pieces: Vec<Piece>, deltas: &mut Vec<ReplyDelta>) {
        for piece in pieces {
            match piece {
                _ if self.has_all_calls() => {}
                Piece::Reasoning(text) => deltas.push(ReplyDelta::Reasoning(text)),
                Piece::Content(text) => deltas.push(ReplyDelta::Content(text)),
                Piece::ToolCall { name, arguments } => {
                    deltas
                        .extend([ReplyDelta::ToolCall { name }, ReplyDelta::Arguments(arguments)]);
                    self.calls += 1;
                }
            }
        }
    }
}
