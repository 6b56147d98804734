//! The options of `run --prompt` and `chat` that shape an answer.

use std::ops::RangeInclusive;

use anyhow::Result;
use clap::{Args, Command, Id};

use crate::text::chat::{Conversation, Message, ReasoningEffort, Role};
use crate::text::generation::{GenerationDefaults, SamplingParams, ranges};

#[derive(Args)]
pub struct AnswerOptions {
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// How much a reasoning model thinks before it answers [default: as its template says]
    #[arg(long, value_name = "LEVEL", value_enum)]
    reasoning_effort: Option<ReasoningEffort>,

    /// The most tokens in an answer [default: 256 for run; for chat, what fits]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_new_tokens: Option<u32>,

    /// The seed for sampling [default: 0 for run, and random for chat]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,

    /// Sample at this temperature, up to 2; 0 always takes the likeliest token [default: the
    /// model's]
    #[arg(long, alias = "temp", value_name = "T", value_parser = within(ranges::TEMPERATURE))]
    temperature: Option<f64>,

    /// Sample among the K likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,

    /// Sample among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = within(ranges::TOP_P))]
    top_p: Option<f64>,

    /// Sample among the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = within(ranges::MIN_P))]
    min_p: Option<f64>,

    /// Sample among the most typical tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = within(ranges::TYPICAL_P))]
    typical_p: Option<f64>,

    /// Weaken the logit of every token in the prompt or the answer by this factor; 1 is none
    #[arg(
        long,
        alias = "repeat-penalty",
        value_name = "F",
        value_parser = within(ranges::REPETITION_PENALTY)
    )]
    repetition_penalty: Option<f64>,

    /// Subtract this, from -2 to 2, from the logit of every token that the answer has used
    #[arg(
        long,
        value_name = "X",
        value_parser = within(ranges::PRESENCE_PENALTY),
        allow_negative_numbers = true
    )]
    presence_penalty: Option<f64>,

    /// The same, once for each time that the answer has used the token
    #[arg(
        long,
        value_name = "X",
        value_parser = within(ranges::FREQUENCY_PENALTY),
        allow_negative_numbers = true
    )]
    frequency_penalty: Option<f64>,
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number
            .ok_or_else(|| format!("it must be a number from {} to {}", range.start(), range.end()))
    }
}

impl AnswerOptions {
    pub fn ids() -> Vec<Id> {
        Self::augment_args(Command::new("")).get_arguments().map(|it| it.get_id().clone()).collect()
    }

    /// A conversation in which the user has said nothing yet.
    pub fn conversation(&self) -> Conversation {
        Conversation {
            messages: self.system.iter().map(|text| Message::text(Role::System, text)).collect(),
            reasoning_effort: self.reasoning_effort,
            ..Conversation::default()
        }
    }

    /// A temperature or a filter turns sampling on, as in `serve`. Without either, the model's
    /// generation config decides.
    pub fn sampling(&self, defaults: &GenerationDefaults) -> Result<SamplingParams> {
        let mut params = SamplingParams {
            max_new_tokens: self.max_new_tokens.map(i128::from),
            seed: self.seed.unwrap_or(0).into(),
            temperature: self.temperature,
            top_k: self.top_k.map(i128::from),
            top_p: self.top_p,
            min_p: self.min_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            ..SamplingParams::default()
        };
        let numbers = [self.temperature, self.top_p, self.min_p, self.typical_p];
        if self.top_k.is_some() || numbers.iter().any(Option::is_some) {
            let temperature = defaults.resolve(self.temperature, "temperature")?;
            params.do_sample = Some(temperature.is_none_or(|it| it >= ranges::MIN_TEMPERATURE));
            // transformers would add a top-k of 50 that nobody has asked for.
            params.top_k = defaults.resolve(params.top_k, "top_k")?.or(Some(0));
        }
        Ok(params)
    }
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    fn sampling(options: &str, generation_config: &str) -> SamplingParams {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("generation_config.json"), generation_config).unwrap();
        let command = AnswerOptions::augment_args(Command::new("x").no_binary_name(true));
        let matches = command.get_matches_from(options.split_whitespace());
        let defaults = GenerationDefaults::load(folder.path()).unwrap();
        AnswerOptions::from_arg_matches(&matches).unwrap().sampling(&defaults).unwrap()
    }

    #[test]
    fn only_a_temperature_or_a_filter_overrides_whether_the_model_samples() {
        let samples = r#"{"do_sample": true, "temperature": 0.6, "top_k": 20}"#;
        assert_eq!(sampling("", samples), SamplingParams::default());
        for (options, config, wanted) in [
            ("--seed 1 --repetition-penalty 1.1", "{}", (None, None)),
            ("--temperature 0.7", "{}", (Some(true), Some(0))),
            ("--top-k 3", "{}", (Some(true), Some(3))),
            ("--min-p 0.1", samples, (Some(true), Some(20))),
            ("--temperature 0 --top-p 0.9", samples, (Some(false), Some(20))),
        ] {
            let params = sampling(options, config);
            assert_eq!((params.do_sample, params.top_k), wanted, "{options}");
        }
    }
}
