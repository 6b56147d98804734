//! Merges a request's sampling parameters over the model's defaults and transformers', into a job.

use crynux_protocol::job::{
    Beams, EarlyStopping, Job, Sampling, SamplingFilters, Token, TokenRules,
};
use serde_json::Value;

use super::offsets::offsets;
use super::{GenerationDefaults, GenerationError, SamplingParams};

const DEFAULT_NEW_TOKENS: i128 = 256;
const DEFAULT_TOP_K: i128 = 50;
const MAX_ROWS: i128 = 1024;
/// Beyond any context or vocabulary, and small enough that sums of counts cannot overflow.
const MAX_COUNT: i128 = u32::MAX as i128;

/// Rows that have ended are filled with the model's pad token, else with `fallback_pad`, else with
/// the first EOS token.
pub fn build_job(
    params: &SamplingParams,
    defaults: &GenerationDefaults,
    prompt: Vec<Token>,
    fallback_pad: Option<Token>,
) -> Result<Job, GenerationError> {
    let do_sample = defaults.resolve(params.do_sample, "do_sample")?.unwrap_or(false);
    defaults.check_supported(do_sample)?;
    let max_new_tokens = within(
        "max_new_tokens",
        params.max_new_tokens.unwrap_or(DEFAULT_NEW_TOKENS).min(MAX_COUNT),
        1,
        MAX_COUNT,
    )?;
    let rows =
        within("num_return_sequences", params.num_return_sequences.unwrap_or(1), 0, MAX_ROWS)?
            .max(1);
    let num_beams = defaults.resolve(params.num_beams, "num_beams")?.unwrap_or(1);
    let num_beams = within("num_beams", num_beams, 1, MAX_ROWS)?;
    let beams =
        (num_beams > 1).then(|| beams(defaults, num_beams, rows, max_new_tokens)).transpose()?;
    if rows > 1 && !do_sample && beams.is_none() {
        return Err(GenerationError::SeveralGreedySequences);
    }
    let offsets = offsets(params)?;
    if beams.is_some() && offsets != Default::default() {
        let what = "presence_penalty, frequency_penalty or logit_bias in a beam search";
        return Err(GenerationError::Unsupported(what.into()));
    }
    let eos_tokens = defaults.tokens("eos_token_id")?;
    let pad_token = match defaults.get("pad_token_id") {
        // Old checkpoints say -1, which does no harm until a row is padded.
        Err(_) if rows == 1 => None,
        pad_token => pad_token?,
    };
    let penalty = defaults.resolve_factor(params.repetition_penalty, "repetition_penalty")?;
    // A beam search treats a pad token of 0 as unset.
    let pad_token = pad_token.or(fallback_pad).filter(|&token| token != 0 || beams.is_none());
    let repetition_penalty = positive("repetition_penalty", penalty.filter(|&it| it != 1.0))?;
    let mut rules = rules(defaults, &eos_tokens, prompt.len(), max_new_tokens)?;
    if let Some(tokens) = params.min_tokens {
        rules.min_length = if tokens == 0 { 0 } else { prompt.len() + tokens.min(max_new_tokens) };
    }
    Ok(Job {
        sampling: Sampling {
            repetition_penalty,
            offsets,
            rules,
            is_masked: false,
            draw: do_sample.then(|| draw(params, defaults)).transpose()?,
            beams,
            on_host: false,
        },
        pad_token: pad_token.or(eos_tokens.first().copied()).unwrap_or(0),
        prompt,
        images: None,
        uses_long_rope: false,
        rows: rows.max(num_beams),
        max_new_tokens,
        seed: params.seed,
        eos_tokens,
        digest: false,
        keep_logits: false,
        keep_draft_logits: false,
        logprobs: None,
    })
}

fn beams(
    defaults: &GenerationDefaults,
    num_beams: usize,
    answers: usize,
    max_new_tokens: usize,
) -> Result<Beams, GenerationError> {
    if answers > num_beams {
        return Err(GenerationError::MoreSequencesThanBeams {
            sequences: answers,
            beams: num_beams,
        });
    }
    if defaults.get::<i64>("num_beam_groups")?.is_some_and(|groups| groups != 1) {
        return Err(GenerationError::Unsupported("the model's num_beam_groups".into()));
    }
    if defaults.get("low_memory")? == Some(true) {
        return Err(GenerationError::Unsupported("the model's low_memory".into()));
    }
    let early_stopping = match defaults.get("early_stopping")? {
        None | Some(Value::Bool(false)) => EarlyStopping::Heuristic,
        Some(Value::Bool(true)) => EarlyStopping::WhenFull,
        Some(word) if word == "never" => EarlyStopping::Never { longest: max_new_tokens },
        Some(_) => return Err(defaults.malformed("early_stopping")),
    };
    Ok(Beams {
        answers,
        length_penalty: defaults.get("length_penalty")?.unwrap_or(1.0),
        early_stopping,
    })
}

/// A filter that would remove nothing becomes `None`.
fn draw(
    params: &SamplingParams,
    defaults: &GenerationDefaults,
) -> Result<SamplingFilters, GenerationError> {
    let temperature = defaults.resolve_factor(params.temperature, "temperature")?;
    let top_k = defaults.resolve(params.top_k, "top_k")?.unwrap_or(DEFAULT_TOP_K);
    let top_p = defaults.resolve(params.top_p, "top_p")?;
    let min_p = defaults.resolve(params.min_p, "min_p")?;
    let typical_p = defaults.resolve(params.typical_p, "typical_p")?;
    Ok(SamplingFilters {
        temperature: positive(
            "temperature",
            temperature.filter(|&temperature| temperature != 1.0),
        )?,
        top_k: Some(within("top_k", top_k.min(MAX_COUNT), 0, MAX_COUNT)?).filter(|&k| k != 0),
        top_p: fraction("top_p", top_p.filter(|&p| p < 1.0))?,
        min_p: fraction("min_p", min_p.filter(|&p| p != 0.0))?,
        typical_p: positive("typical_p", typical_p.filter(|&p| p < 1.0))?,
    })
}

fn rules(
    defaults: &GenerationDefaults,
    eos_tokens: &[Token],
    prompt_length: usize,
    max_new_tokens: usize,
) -> Result<TokenRules, GenerationError> {
    let count = |key| -> Result<_, GenerationError> {
        Ok(defaults.get::<i32>(key)?.map(|count| count.max(0) as usize))
    };
    let min_length = match count("min_new_tokens")? {
        Some(new_tokens) => prompt_length + new_tokens,
        None => count("min_length")?.unwrap_or(0),
    };

    // transformers forces BOS as the second token of the sequence, so only after a one-token
    // prompt.
    let forced_bos =
        if prompt_length == 1 { defaults.tokens("forced_bos_token_id")? } else { Vec::new() };
    let first_free = prompt_length + usize::from(!forced_bos.is_empty());
    let last = prompt_length + max_new_tokens - 1;
    let mut forced = vec![(1, forced_bos), (last, defaults.tokens("forced_eos_token_id")?)];
    forced.retain(|(_, tokens)| !tokens.is_empty());
    if forced.len() == 2 && last == 1 {
        forced.remove(0);
    }

    let suppressed_first = defaults.tokens("begin_suppress_tokens")?;
    Ok(TokenRules {
        no_repeat_ngram: count("no_repeat_ngram_size")?.filter(|&size| size > 0),
        bad_words: bad_words(defaults, eos_tokens)?,
        min_length: if eos_tokens.is_empty() || min_length <= prompt_length {
            0
        } else {
            min_length
        },
        forced,
        suppressed: defaults.tokens("suppress_tokens")?,
        suppressed_at: (!suppressed_first.is_empty()).then_some((first_free, suppressed_first)),
    })
}

fn bad_words(
    defaults: &GenerationDefaults,
    eos_tokens: &[Token],
) -> Result<Vec<Vec<Token>>, GenerationError> {
    let Some(mut words) = defaults.get::<Vec<Vec<Token>>>("bad_words_ids")? else {
        return Ok(Vec::new());
    };
    // An EOS token cannot be banned on its own.
    words.retain(|word| !matches!(word.as_slice(), [token] if eos_tokens.contains(token)));
    if words.is_empty() || words.iter().any(Vec::is_empty) {
        return Err(defaults.malformed("bad_words_ids"));
    }
    Ok(words)
}

fn within(name: &'static str, value: i128, min: i128, max: i128) -> Result<usize, GenerationError> {
    let fitting = usize::try_from(value).ok().filter(|_| (min..=max).contains(&value));
    fitting.ok_or_else(|| out_of_range(name, &format!("from {min} to {max}"), value))
}

fn positive(name: &'static str, value: Option<f64>) -> Result<Option<f64>, GenerationError> {
    match value {
        Some(value) if value <= 0.0 || value.is_nan() => Err(out_of_range(name, "above 0", value)),
        _ => Ok(value),
    }
}

fn fraction(name: &'static str, value: Option<f64>) -> Result<Option<f64>, GenerationError> {
    match value {
        Some(value) if !(0.0..=1.0).contains(&value) => {
            Err(out_of_range(name, "from 0 to 1", value))
        }
        _ => Ok(value),
    }
}

pub(super) fn out_of_range(
    name: &'static str,
    expected: &str,
    value: impl ToString,
) -> GenerationError {
    GenerationError::OutOfRange { name, expected: expected.into(), value: value.to_string() }
}
