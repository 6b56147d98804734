//! Merges a task's settings over the model's and transformers' own, into a job.

use crynux_protocol::job::{Beams, Draw, EarlyStopping, Job, Sampling, Token, TokenRules};
use serde_json::Value;

use crate::crynux::task::{GenerationConfig, GenerationDefaults, LlmTask, TaskError};

const DEFAULT_NEW_TOKENS: i128 = 256;
const DEFAULT_TOP_K: i128 = 50;
const MAX_ROWS: i128 = 1024;
/// Beyond any context or vocabulary, and small enough that sums of counts cannot overflow.
const MAX_COUNT: i128 = u32::MAX as i128;

/// `fallback_pad` fills ended rows if the model names no pad token; without it, the first end token does.
pub fn job(
    task: &LlmTask,
    model: &GenerationDefaults,
    prompt: Vec<Token>,
    fallback_pad: Option<Token>,
) -> Result<Job, TaskError> {
    let config = &task.generation_config;
    let sampling = model.under(config.do_sample, "do_sample")?.unwrap_or(false);
    check_supported(task, model, sampling)?;
    let seed = within("seed", task.seed, 0, u32::MAX.into())? as u64;
    let max_new_tokens = within(
        "max_new_tokens",
        config.max_new_tokens.unwrap_or(DEFAULT_NEW_TOKENS).min(MAX_COUNT),
        1,
        MAX_COUNT,
    )?;
    let rows =
        within("num_return_sequences", config.num_return_sequences.unwrap_or(1), 0, MAX_ROWS)?
            .max(1);
    let width = model.under(config.num_beams, "num_beams")?.unwrap_or(1);
    let width = within("num_beams", width, 1, MAX_ROWS)?;
    let beams = (width > 1).then(|| beams(model, width, rows, max_new_tokens)).transpose()?;
    if rows > 1 && !sampling && beams.is_none() {
        return Err(TaskError::execution(
            "num_return_sequences above 1 needs do_sample or num_beams",
        ));
    }
    let eos_tokens = model.tokens("eos_token_id")?;
    let pad_token = match model.get("pad_token_id") {
        // Old checkpoints say -1, which does no harm until a row is padded.
        Err(_) if rows == 1 => None,
        pad_token => pad_token?,
    };
    let penalty = model.factor_under(config.repetition_penalty, "repetition_penalty")?;
    // A beam search takes a pad token of 0 for none.
    let pad_token = pad_token.or(fallback_pad).filter(|&token| token != 0 || beams.is_none());
    Ok(Job {
        sampling: Sampling {
            repetition_penalty: positive(
                "repetition_penalty",
                penalty.filter(|&penalty| penalty != 1.0),
            )?,
            rules: rules(model, &eos_tokens, prompt.len(), max_new_tokens)?,
            draw: sampling.then(|| draw(config, model)).transpose()?,
            beams,
        },
        pad_token: pad_token.or(eos_tokens.first().copied()).unwrap_or(0),
        prompt,
        images: None,
        uses_long_rope: false,
        rows: rows.max(width),
        max_new_tokens,
        seed,
        eos_tokens,
        digest: false,
        keep_logits: false,
        logprobs: None,
    })
}

/// A job for a caller that is not bound to transformers' defaults: it samples unless the
/// temperature is 0, never searches, and filters only as it or the model asks.
pub fn sampling_job(
    mut config: GenerationConfig,
    model: &GenerationDefaults,
    prompt: Vec<Token>,
) -> Result<Job, TaskError> {
    config.temperature = model.under(config.temperature, "temperature")?;
    config.do_sample = Some(config.temperature != Some(0.0));
    config.top_k = model.under(config.top_k, "top_k")?.or(Some(0));
    config.num_beams = Some(1);
    let task = LlmTask::from_prompt("", "", None, None, None);
    job(&LlmTask { generation_config: config, ..task }, model, prompt, None)
}

/// Whether every token is simply the largest logit's, whatever the prompt.
pub fn is_plain_greedy(task: &LlmTask, model: &GenerationDefaults) -> bool {
    let has_beams = model.under(task.generation_config.num_beams, "num_beams");
    let has_beams = has_beams.is_ok_and(|beams| beams.is_some_and(|beams| beams != 1));
    // The shortest prompt brings out every rule.
    !has_beams
        && job(task, model, vec![0], None).is_ok_and(|job| job.sampling == Sampling::default())
}

fn check_supported(
    task: &LlmTask,
    model: &GenerationDefaults,
    sampling: bool,
) -> Result<(), TaskError> {
    if task.quantize_bits.is_some() {
        return Err(TaskError::unsupported("quantize_bits"));
    }
    model.check_supported(sampling, task.origin)
}

fn beams(
    model: &GenerationDefaults,
    width: usize,
    answers: usize,
    max_new_tokens: usize,
) -> Result<Beams, TaskError> {
    if answers > width {
        return Err(TaskError::execution(format_args!(
            "num_return_sequences is {answers}, which is more than the {width} of num_beams"
        )));
    }
    if model.get::<i64>("num_beam_groups")?.is_some_and(|groups| groups != 1) {
        return Err(TaskError::unsupported("the model's num_beam_groups"));
    }
    if model.get("low_memory")? == Some(true) {
        return Err(TaskError::unsupported("the model's low_memory"));
    }
    let early_stopping = match model.get("early_stopping")? {
        None | Some(Value::Bool(false)) => EarlyStopping::WhenBehind,
        Some(Value::Bool(true)) => EarlyStopping::WhenFull,
        Some(word) if word == "never" => EarlyStopping::Never { longest: max_new_tokens },
        Some(_) => return Err(model.malformed("early_stopping")),
    };
    Ok(Beams {
        answers,
        length_penalty: model.get("length_penalty")?.unwrap_or(1.0),
        early_stopping,
    })
}

/// A filter that would remove nothing becomes `None`.
fn draw(config: &GenerationConfig, model: &GenerationDefaults) -> Result<Draw, TaskError> {
    let temperature = model.factor_under(config.temperature, "temperature")?;
    let top_k = model.under(config.top_k, "top_k")?.unwrap_or(DEFAULT_TOP_K);
    let top_p = model.under(config.top_p, "top_p")?;
    let min_p = model.under(config.min_p, "min_p")?;
    let typical_p = model.under(config.typical_p, "typical_p")?;
    Ok(Draw {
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
    model: &GenerationDefaults,
    eos_tokens: &[Token],
    prompt_length: usize,
    max_new_tokens: usize,
) -> Result<TokenRules, TaskError> {
    let count = |key| -> Result<_, TaskError> {
        Ok(model.get::<i32>(key)?.map(|count| count.max(0) as usize))
    };
    let min_length = match count("min_new_tokens")? {
        Some(new_tokens) => prompt_length + new_tokens,
        None => count("min_length")?.unwrap_or(0),
    };

    // transformers forces BOS as the second token of the sequence, so only after a one-token prompt.
    let forced_bos =
        if prompt_length == 1 { model.tokens("forced_bos_token_id")? } else { Vec::new() };
    let first_free = prompt_length + usize::from(!forced_bos.is_empty());
    let last = prompt_length + max_new_tokens - 1;
    let mut forced = vec![(1, forced_bos), (last, model.tokens("forced_eos_token_id")?)];
    forced.retain(|(_, tokens)| !tokens.is_empty());
    if forced.len() == 2 && last == 1 {
        forced.remove(0);
    }

    let suppressed_first = model.tokens("begin_suppress_tokens")?;
    Ok(TokenRules {
        no_repeat_ngram: count("no_repeat_ngram_size")?.filter(|&size| size > 0),
        bad_words: bad_words(model, eos_tokens)?,
        min_length: if eos_tokens.is_empty() || min_length <= prompt_length {
            0
        } else {
            min_length
        },
        forced,
        suppressed: model.tokens("suppress_tokens")?,
        suppressed_at: (!suppressed_first.is_empty()).then_some((first_free, suppressed_first)),
    })
}

fn bad_words(
    model: &GenerationDefaults,
    eos_tokens: &[Token],
) -> Result<Vec<Vec<Token>>, TaskError> {
    let Some(mut words) = model.get::<Vec<Vec<Token>>>("bad_words_ids")? else {
        return Ok(Vec::new());
    };
    // An end token cannot be banned on its own.
    words.retain(|word| !matches!(word.as_slice(), [token] if eos_tokens.contains(token)));
    if words.is_empty() || words.iter().any(Vec::is_empty) {
        return Err(model.malformed("bad_words_ids"));
    }
    Ok(words)
}

fn within(name: &str, value: i128, least: i128, most: i128) -> Result<usize, TaskError> {
    let fitting = usize::try_from(value).ok().filter(|_| (least..=most).contains(&value));
    fitting.ok_or_else(|| {
        TaskError::execution(format_args!("{name} must be from {least} to {most}, not {value}"))
    })
}

fn positive(name: &str, value: Option<f64>) -> Result<Option<f64>, TaskError> {
    match value {
        Some(value) if value <= 0.0 || value.is_nan() => {
            Err(TaskError::execution(format_args!("{name} must be above 0, not {value}")))
        }
        _ => Ok(value),
    }
}

fn fraction(name: &str, value: Option<f64>) -> Result<Option<f64>, TaskError> {
    match value {
        Some(value) if !(0.0..=1.0).contains(&value) => {
            Err(TaskError::execution(format_args!("{name} must be from 0 to 1, not {value}")))
        }
        _ => Ok(value),
    }
}
