//! One choice of a request: its tokens in, and its deltas out.

use crynux_protocol::job::Token;
use crynux_protocol::step::Logprobs;

use super::{GenerationParams, TokenLogprobs};
use crate::text::prompt::{TokenByteDecoder, Tokenizer, TokenizerError};
use crate::text::reply::{FinishReason, ReplyDecoder, ReplyDelta, ReplyParser};

/// What one token has added to a choice.
pub struct Delta {
    pub choice: usize,
    pub is_first: bool,
    pub parts: Vec<ReplyDelta>,
    /// Set if the request asked for them. EOS has none.
    pub logprobs: Option<Vec<TokenLogprobs>>,
    pub finish_reason: Option<FinishReason>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        let has_logprobs = self.logprobs.as_ref().is_some_and(|tokens| !tokens.is_empty());
        !self.is_first && !has_logprobs && self.parts.is_empty() && self.finish_reason.is_none()
    }
}

pub struct Choice {
    index: usize,
    decoder: ReplyDecoder,
    /// Set if the request asked for log-probabilities.
    byte_decoder: Option<TokenByteDecoder>,
    eos_tokens: Vec<Token>,
    hides_reasoning: bool,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

impl Choice {
    pub fn new(
        index: usize,
        tokenizer: &Tokenizer,
        eos_tokens: &[Token],
        parser: Option<ReplyParser>,
        params: &GenerationParams,
    ) -> Self {
        Self {
            index,
            decoder: ReplyDecoder::new(tokenizer, eos_tokens, parser, params.stops.clone().into()),
            byte_decoder: params.logprobs.map(|_| tokenizer.byte_decoder()),
            eos_tokens: eos_tokens.into(),
            hides_reasoning: params.hides_reasoning,
            tokens: 0,
            reasoning_tokens: 0,
        }
    }

    pub fn finish_reason(&self) -> Option<&FinishReason> {
        self.decoder.finish_reason()
    }

    pub fn has_ended(&self) -> bool {
        self.finish_reason().is_some()
    }

    pub fn push(
        &mut self,
        token: Token,
        logprobs: Option<&Logprobs>,
    ) -> Result<Delta, TokenizerError> {
        let logprobs = logprobs.zip(self.byte_decoder.as_ref()).map(|(logprobs, decoder)| {
            let own = || TokenLogprobs::new(token, logprobs, self.decoder.characters(), decoder);
            (!self.eos_tokens.contains(&token)).then(own).into_iter().collect()
        });
        self.tokens += 1;
        let parts = self.decoder.push(token)?;
        Ok(Delta { is_first: self.tokens == 1, logprobs, ..self.delta(parts) })
    }

    /// Ends the choice because the task has run out of tokens.
    pub fn finish(&mut self) -> Result<Delta, TokenizerError> {
        let parts = self.decoder.finish()?;
        Ok(self.delta(parts))
    }

    fn delta(&mut self, mut parts: Vec<ReplyDelta>) -> Delta {
        let is_reasoning = |part: &ReplyDelta| matches!(part, ReplyDelta::Reasoning(_));
        if parts.iter().any(is_reasoning) {
            self.reasoning_tokens = self.tokens;
        }
        parts.retain(|part| !(self.hides_reasoning && is_reasoning(part)));
        let finish_reason = self.finish_reason().cloned();
        Delta { choice: self.index, is_first: false, parts, logprobs: None, finish_reason }
    }
}
