//! Checks OpenAI's penalties and `logit_bias`. No generation config has them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crynux_protocol::job::LogitOffsets;

use super::job::out_of_range;
use super::ranges::{FREQUENCY_PENALTY, MAX_BIAS, MAX_BIASED_TOKENS, PRESENCE_PENALTY};
use super::{GenerationError, SamplingParams};

pub fn offsets(params: &SamplingParams) -> Result<LogitOffsets, GenerationError> {
    let penalty = |name, value: Option<f64>, range: RangeInclusive<f64>| match value.unwrap_or(0.0)
    {
        value if range.contains(&value) => Ok(value as f32),
        value => Err(out_of_range(name, "from -2 to 2", value)),
    };
    if params.logit_bias.len() > MAX_BIASED_TOKENS {
        let expected = format!("at most {MAX_BIASED_TOKENS} tokens long");
        return Err(out_of_range("logit_bias", &expected, params.logit_bias.len()));
    }
    let mut bias = BTreeMap::new();
    for &(token, value) in &params.logit_bias {
        if !(-MAX_BIAS..=MAX_BIAS).contains(&value) {
            return Err(out_of_range("logit_bias", "from -100 to 100", value));
        }
        bias.insert(token, if value == -MAX_BIAS { f32::NEG_INFINITY } else { value });
    }
    Ok(LogitOffsets {
        presence_penalty: penalty("presence_penalty", params.presence_penalty, PRESENCE_PENALTY)?,
        frequency_penalty: penalty(
            "frequency_penalty",
            params.frequency_penalty,
            FREQUENCY_PENALTY,
        )?,
        bias: bias.into_iter().collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_bias_of_a_token_counts_and_minus_100_bans_it() {
        let biased = |logit_bias| offsets(&SamplingParams { logit_bias, ..Default::default() });
        let bias = biased(vec![(7, 1.0), (2, -100.0), (7, -99.0)]).unwrap().bias;
        assert_eq!(bias, [(2, f32::NEG_INFINITY), (7, -99.0)]);
        for bad in [vec![(1, f32::NAN)], vec![(1, 101.0)], vec![(1, 0.0); MAX_BIASED_TOKENS + 1]] {
            assert!(biased(bad).unwrap_err().to_string().starts_with("logit_bias must be"));
        }
    }
}
