//! Untimed requests that find which parameters the server takes, and how it counts tokens.

use super::client::ChatSettings;
use super::error::RequestError;
use super::words::{Purpose, message};
use super::{ApiClient, Load};

/// Short enough for any context, even where a byte is a token.
const SHORT_PROBE_WORDS: usize = 17;
/// A longer probe would take time, and be no more exact.
const LONG_PROBE_TOKENS: u32 = 2048;

/// A prompt's length as a linear function of its words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenScale {
    /// The chat template's tokens.
    overhead: f64,
    per_word: f64,
}

impl TokenScale {
    const GUESS: Self = Self { overhead: 0.0, per_word: 1.0 };

    /// From the tokens of a prompt of one word, and of a longer one.
    fn fit(one_word: u64, words: usize, tokens: u64) -> Option<Self> {
        let per_word = (tokens as f64 - one_word as f64) / (words - 1) as f64;
        // No tokenizer joins so many words, so the counts are not real.
        (per_word >= 0.25).then_some(Self { overhead: one_word as f64 - per_word, per_word })
    }

    pub fn words_in_message(self, tokens: u32) -> usize {
        (f64::from(tokens) / self.per_word).round().max(1.0) as usize
    }

    pub fn words_in_prompt(self, tokens: u32) -> usize {
        self.words_in_message(tokens.saturating_sub(self.overhead as u32))
    }
}

/// The first request also waits for a server that is still loading its model.
pub fn calibrate(
    client: &ApiClient,
    model: String,
    load: &Load,
    seed: u32,
) -> Result<(ChatSettings, TokenScale), RequestError> {
    let probe = |settings: &ChatSettings, words| {
        // A system message has its own share of the template. Its text must not be cached yet.
        let system = (load.system_tokens > 0).then(|| message(seed, Purpose::System, 1));
        let messages = system.into_iter().chain([message(seed, Purpose::Probe, words)]);
        client.chat(settings, &Vec::from_iter(messages), 1).map(|it| it.measured.prompt_tokens)
    };
    let temperature = load.temperature;
    let mut settings = ChatSettings { model, temperature, ignore_eos: true, include_usage: true };
    let one_word = loop {
        match probe(&settings, 1) {
            Err(error) if error.is_bad_request() && settings.ignore_eos => {
                settings.ignore_eos = false;
            }
            Err(error) if error.is_bad_request() && settings.include_usage => {
                (settings.ignore_eos, settings.include_usage) = (true, false);
            }
            outcome => break outcome?,
        }
    };
    if !settings.ignore_eos {
        tracing::warn!("the server refuses ignore_eos, so answers may end before --new-tokens");
    }

    let fit = |words| -> Result<_, RequestError> {
        let Some(one_word) = one_word else { return Ok(None) };
        Ok(probe(&settings, words)?.and_then(|tokens| TokenScale::fit(one_word, words, tokens)))
    };
    let Some(rough) = fit(SHORT_PROBE_WORDS)? else {
        tracing::warn!("the server does not count tokens, so a word or a chunk is taken for one");
        return Ok((settings, TokenScale::GUESS));
    };
    let scale = match rough
        .words_in_prompt(LONG_PROBE_TOKENS.min(load.prompt_tokens + load.system_tokens))
    {
        ..=SHORT_PROBE_WORDS => rough,
        words => fit(words)?.unwrap_or(rough),
    };
    // The word of the probes' system message is not part of the template.
    let system_word = if load.system_tokens > 0 { scale.per_word } else { 0.0 };
    Ok((settings, TokenScale { overhead: scale.overhead - system_word, ..scale }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_counts_towards_a_prompt_but_not_towards_a_message() {
        // The template has 20 tokens, and a word 5.
        let scale = TokenScale::fit(25, 17, 105).unwrap();
        assert_eq!((scale.words_in_prompt(520), scale.words_in_message(520)), (100, 104));
        assert_eq!((scale.words_in_prompt(3), scale.words_in_message(1)), (1, 1));
    }

    #[test]
    fn counts_that_do_not_grow_give_no_scale() {
        assert_eq!([0, 25, 26].map(|tokens| TokenScale::fit(25, 17, tokens)), [None; 3]);
    }
}
