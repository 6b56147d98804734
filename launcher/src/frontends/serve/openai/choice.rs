//! Turns one choice's tokens into text, reasoning and tool calls, whether or not it is streamed.

use crynux_protocol::job::{Job, Token};
use crynux_protocol::step::Logprobs;

use super::request::GenerationRequest;
use crate::text::prompt::{DecoderKind, TokenByteDecoder, Tokenizer, TokenizerError};
use crate::text::reply::{IncrementalDetokenizer, ReplyDelta, ReplyParser, StopReason};

/// Some tokenizers mark these tags as special, so that decoding would drop them.
const TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
/// What OpenAI reports for a token that cannot occur.
const MIN_LOGPROB: f32 = -9999.0;

/// What a choice has produced since the last delta.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
    /// Set if the request asked for log-probabilities.
    pub tokens: Option<Vec<TokenLogprobs>>,
    pub finish_reason: Option<&'static str>,
}

pub struct ToolCall {
    pub index: usize,
    pub name: String,
    pub arguments: String,
}

pub struct TokenLogprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
    /// In characters, from the start of the completion.
    pub offset: usize,
}

pub struct Logprob {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

impl Logprob {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        let has_text = !self.reasoning.is_empty() || !self.content.is_empty();
        let has_tokens = self.tokens.as_ref().is_some_and(|tokens| !tokens.is_empty());
        !(self.is_first || has_text || has_tokens)
            && self.calls.is_empty()
            && self.finish_reason.is_none()
    }

    pub fn merge(&mut self, later: Self) {
        self.index = later.index;
        self.reasoning += &later.reasoning;
        self.content += &later.content;
        self.calls.extend(later.calls);
        if let Some(tokens) = later.tokens {
            self.tokens.get_or_insert_default().extend(tokens);
        }
        self.finish_reason = later.finish_reason;
    }
}

pub struct Choice {
    index: usize,
    tokenizer: Tokenizer,
    byte_decoder: TokenByteDecoder,
    eos_tokens: Vec<Token>,
    /// `None` once the choice has ended.
    text: Option<IncrementalDetokenizer>,
    parser: ReplyParser,
    is_chat: bool,
    max_calls: usize,
    calls: usize,
    /// A SentencePiece vocabulary puts a space before a reply's first word.
    drops_space: bool,
    characters: usize,
    /// How many tokens it has generated, EOS included.
    pub tokens: usize,
}

impl Choice {
    pub fn for_request(request: &GenerationRequest) -> Vec<Self> {
        let (tokenizer, byte_decoder) = (&request.tokenizer, request.tokenizer.byte_decoder());
        let rows = request
            .jobs
            .iter()
            .map(|prepared| &prepared.job)
            .flat_map(|job| std::iter::repeat_n(job, job.rows));
        let choice = |(index, job): (usize, &Job)| Self {
            index,
            tokenizer: tokenizer.clone(),
            byte_decoder: byte_decoder.clone(),
            eos_tokens: job.eos_tokens.clone(),
            text: Some(IncrementalDetokenizer::verbatim(tokenizer)),
            parser: request.parser.clone().unwrap_or_default().with_stops(request.stops.clone()),
            is_chat: request.parser.is_some(),
            max_calls: if request.stops_after_first_call { 1 } else { usize::MAX },
            calls: 0,
            drops_space: request.parser.is_some()
                && tokenizer.decoder_kind() == DecoderKind::SentencePiece,
            characters: 0,
            tokens: 0,
        };
        rows.enumerate().map(choice).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.text.is_none()
    }

    /// A choice that has ended ignores further tokens.
    pub fn push(
        &mut self,
        token: Token,
        logprobs: Option<&Logprobs>,
    ) -> Result<Delta, TokenizerError> {
        let mut delta = Delta { index: self.index, ..Delta::default() };
        let Some(stream) = &mut self.text else { return Ok(delta) };
        (delta.is_first, self.tokens) = (self.tokens == 0, self.tokens + 1);
        delta.tokens = logprobs.map(|_| Vec::new());
        if self.eos_tokens.contains(&token) {
            return self.end(delta, StopReason::Eos);
        }
        let mut text = stream.push(token)?;
        if self.is_chat && self.tokenizer.non_special_piece(token).is_none() {
            let name = self.byte_decoder.bytes(token);
            text.extend(TAGS.into_iter().find(|tag| tag.as_bytes() == name));
        }
        delta.tokens = logprobs.map(|logprobs| vec![self.token_logprobs(token, logprobs)]);
        self.parse(&text, &mut delta);
        match self.parser.is_stopped() || self.calls == self.max_calls {
            true => self.end(delta, StopReason::StopString),
            false => Ok(delta),
        }
    }

    /// Ends the choice because the task has run out of tokens.
    pub fn finish_at_length(&mut self) -> Result<Delta, TokenizerError> {
        self.end(Delta { index: self.index, ..Delta::default() }, StopReason::Length)
    }

    fn end(&mut self, mut delta: Delta, ending: StopReason) -> Result<Delta, TokenizerError> {
        let Some(stream) = self.text.take() else { return Ok(delta) };
        self.parse(&stream.finish()?, &mut delta);
        let rest = self.parser.finish(ending);
        self.add_pieces(rest, &mut delta);
        delta.finish_reason =
            Some(match ending != StopReason::Length || self.parser.is_stopped() {
                true if self.calls > 0 => "tool_calls",
                true => "stop",
                false => "length",
            });
        Ok(delta)
    }

    fn parse(&mut self, mut text: &str, delta: &mut Delta) {
        if !text.is_empty() && std::mem::take(&mut self.drops_space) {
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.characters += text.chars().count();
        let pieces = self.parser.push(text);
        self.add_pieces(pieces, delta);
    }

    fn add_pieces(&mut self, pieces: Vec<ReplyDelta>, delta: &mut Delta) {
        for piece in pieces {
            match piece {
                _ if self.calls == self.max_calls => {}
                ReplyDelta::Reasoning(text) => delta.reasoning += &text,
                ReplyDelta::Content(text) => delta.content += &text,
                ReplyDelta::ToolCall { name, arguments } => {
                    delta.calls.push(ToolCall { index: self.calls, name, arguments });
                    self.calls += 1;
                }
            }
        }
    }

    fn token_logprobs(&self, token: Token, logprobs: &Logprobs) -> TokenLogprobs {
        let with_bytes = |&(token, logprob): &(Token, f32)| Logprob {
            bytes: self.byte_decoder.bytes(token),
            logprob: logprob.max(MIN_LOGPROB),
        };
        TokenLogprobs {
            chosen: with_bytes(&(token, logprobs.chosen)),
            top: logprobs.top.iter().map(with_bytes).collect(),
            offset: self.characters,
        }
    }
}
