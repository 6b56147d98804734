//! Log-probabilities, with their tokens' text.

use crynux_protocol::job::Token;
use crynux_protocol::step::Logprobs;

use crate::text::prompt::TokenByteDecoder;

pub const MAX_TOP_LOGPROBS: usize = 20;
/// What OpenAI reports for a token that cannot occur.
const MIN_LOGPROB: f32 = -9999.0;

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

impl TokenLogprobs {
    pub fn new(
        token: Token,
        logprobs: &Logprobs,
        offset: usize,
        decoder: &TokenByteDecoder,
    ) -> Self {
        let with_bytes = |&(token, logprob): &(Token, f32)| Logprob {
            bytes: decoder.bytes(token),
            logprob: logprob.max(MIN_LOGPROB),
        };
        let top = logprobs.top.iter().map(with_bytes).collect();
        Self { chosen: with_bytes(&(token, logprobs.chosen)), top, offset }
    }
}

impl Logprob {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}
