//! Where stop strings end a job's rows.
//!
//! The ranks know no text, so they decode a stopped row until every row has ended. No row's tokens
//! depend on another's, so padding it afterwards gives what transformers gives.

use crynux_protocol::job::{Job, Token};

use super::{GenerationDefaults, GenerationError, SamplingParams};
use crate::engine::StopCondition;
use crate::text::prompt::Tokenizer;
use crate::text::reply::{DecodedStopStrings, StopStringCriteria};

const MAX_STRINGS: usize = 256;
const MAX_STRING_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct StopCriteria(Matcher);

#[derive(Clone, Debug)]
enum Matcher {
    Tokens(StopStringCriteria),
    Decoded(DecodedStopStrings),
}

impl StopCriteria {
    /// Matches as transformers does. `None` if neither the request nor the model has stop strings.
    pub fn new(
        requested: Option<&[String]>,
        params: &SamplingParams,
        defaults: &GenerationDefaults,
        tokenizer: &Tokenizer,
        prompt: &[Token],
    ) -> Result<Option<Self>, GenerationError> {
        let strings = defaults.stop_strings(requested)?.unwrap_or_default();
        let matcher =
            |strings| StopStringCriteria::after(prompt, strings, tokenizer.byte_decoder());
        Ok(checked(strings, params, defaults)?.map(|it| Self(Matcher::Tokens(matcher(it)))))
    }

    /// Matches in a row's decoded new text, and ignores empty strings.
    pub fn on_decoded_text(
        requested: Option<&[String]>,
        params: &SamplingParams,
        defaults: &GenerationDefaults,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, GenerationError> {
        let mut strings = defaults.stop_strings(requested)?.unwrap_or_default();
        strings.retain(|string| !string.is_empty());
        let matcher = |strings| DecodedStopStrings::new(strings, tokenizer);
        Ok(checked(strings, params, defaults)?.map(|it| Self(Matcher::Decoded(matcher(it)))))
    }

    /// Where a row's decoded text is cut. transformers cuts nothing.
    pub fn cut(&self, text: &str) -> Option<usize> {
        match &self.0 {
            Matcher::Tokens(_) => None,
            Matcher::Decoded(strings) => strings.find(text),
        }
    }

    /// The condition is met once every row has reached a stop string or an EOS token.
    pub fn stop_condition(&self, job: &Job) -> StopCondition {
        let (mut open, eos_tokens) = (vec![Some(self.0.clone()); job.rows], job.eos_tokens.clone());
        Box::new(move |tokens| {
            for (row, &token) in open.iter_mut().zip(tokens) {
                row.take_if(|row| eos_tokens.contains(&token) || row.stops_at(token));
            }
            open.iter().all(Option::is_none)
        })
    }

    /// The row's length up to and including its stop string, if one ended it.
    pub fn stopped_length(&self, job: &Job, row: &[Token]) -> Option<usize> {
        let end = row.iter().position(|token| job.eos_tokens.contains(token));
        let mut strings = self.0.clone();
        let live = &row[..end.map_or(row.len(), |end| end + 1)];
        live.iter().position(|&token| strings.stops_at(token)).map(|last| last + 1)
    }
}

impl Matcher {
    fn stops_at(&mut self, token: Token) -> bool {
        match self {
            Self::Tokens(strings) => strings.stops_at(token),
            Self::Decoded(strings) => strings.stops_at(token),
        }
    }
}

/// The strings, if there are any and a job can obey them.
fn checked(
    strings: Vec<String>,
    params: &SamplingParams,
    defaults: &GenerationDefaults,
) -> Result<Option<Vec<String>>, GenerationError> {
    if strings.is_empty() {
        return Ok(None);
    }
    if defaults.resolve(params.num_beams, "num_beams")?.is_some_and(|beams| beams != 1) {
        let what = "stop_strings with num_beams other than 1";
        return Err(GenerationError::Unsupported(what.into()));
    }
    if strings.len() > MAX_STRINGS || strings.iter().any(|it| it.len() > MAX_STRING_BYTES) {
        return Err(GenerationError::Unsupported(format!(
            "having over {MAX_STRINGS} stop_strings, or one over {MAX_STRING_BYTES} bytes,"
        )));
    }
    Ok(Some(strings))
}
