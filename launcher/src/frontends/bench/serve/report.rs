//! The figures of a run, from the outcome of each request.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::client::ChatSettings;
use super::error::RequestError;
use super::statistics::Latency;
use super::stream::Measured;
use super::{ApiUrl, Load, ServeBenchError};

pub(super) struct Outcome {
    pub turn: u32,
    pub result: Result<Measured, RequestError>,
}

/// Only requests that succeeded count towards tokens and times.
#[derive(Debug, Serialize)]
pub struct ServeReport {
    version: u32,
    pub(super) url: String,
    pub(super) model: String,
    pub(super) load: Load,
    ignore_eos: bool,
    pub(super) seconds: f64,
    #[serde(flatten)]
    pub(super) all: Turns,
    pub(super) requests_per_s: f64,
    pub(super) output_tokens: u64,
    pub(super) output_tokens_per_s: f64,
    /// How many answers ended before `--new-tokens`.
    pub(super) short_answers: usize,
    pub(super) first_turns: Turns,
    pub(super) later_turns: Turns,
    pub(super) between_tokens_ms: Option<Latency>,
    pub(super) request_ms: Option<Latency>,
    pub(super) failed: usize,
    /// The most frequent comes first.
    pub(super) failures: Vec<FailureCount>,
}

/// A count is `None` if the server gave it for no request.
#[derive(Debug, Serialize)]
pub(super) struct Turns {
    pub requests: usize,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub first_token_ms: Option<Latency>,
}

#[derive(Debug, Serialize)]
pub(super) struct FailureCount {
    #[serde(serialize_with = "as_text")]
    pub cause: RequestError,
    pub count: usize,
}

fn as_text<S: Serializer>(cause: &RequestError, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(cause)
}

impl Turns {
    fn of(replies: &[&Measured]) -> Self {
        // vLLM leaves the cached tokens out where there are none.
        let total = |count: fn(&Measured) -> Option<u64>| {
            replies.iter().filter_map(|reply| count(reply)).reduce(u64::saturating_add)
        };
        Self {
            requests: replies.len(),
            prompt_tokens: total(|reply| reply.prompt_tokens),
            cached_tokens: total(|reply| reply.cached_tokens),
            first_token_ms: Latency::of(replies.iter().map(|reply| reply.first_token())),
        }
    }
}

impl ServeReport {
    pub(super) fn new(
        url: &ApiUrl,
        settings: ChatSettings,
        load: Load,
        outcomes: &[Outcome],
        elapsed: Duration,
    ) -> Self {
        let replies = |is_wanted: fn(u32) -> bool| {
            let wanted = outcomes.iter().filter(|outcome| is_wanted(outcome.turn));
            Vec::from_iter(wanted.filter_map(|outcome| outcome.result.as_ref().ok()))
        };
        let (all, seconds) = (replies(|_| true), elapsed.as_secs_f64());
        let lengths = all.iter().map(|reply| reply.output_tokens());
        let output_tokens = lengths.clone().fold(0, u64::saturating_add);
        Self {
            version: 1,
            url: url.to_string(),
            model: settings.model,
            load,
            ignore_eos: settings.ignore_eos,
            seconds,
            all: Turns::of(&all),
            requests_per_s: all.len() as f64 / seconds,
            output_tokens,
            output_tokens_per_s: output_tokens as f64 / seconds,
            short_answers: lengths.filter(|&length| length < load.new_tokens.into()).count(),
            first_turns: Turns::of(&replies(|turn| turn == 0)),
            later_turns: Turns::of(&replies(|turn| turn > 0)),
            between_tokens_ms: Latency::of(all.iter().flat_map(|reply| reply.gaps())),
            request_ms: Latency::of(all.iter().map(|reply| reply.end)),
            failed: outcomes.len() - all.len(),
            failures: count_failures(outcomes),
        }
    }

    /// An error if any request failed.
    pub fn check(&self) -> Result<(), ServeBenchError> {
        let Some(FailureCount { cause, count }) = self.failures.first() else { return Ok(()) };
        let (failed, sent) = (self.failed, self.failed + self.all.requests);
        Err(ServeBenchError::Failures { failed, sent, count: *count, cause: cause.clone() })
    }
}

fn count_failures(outcomes: &[Outcome]) -> Vec<FailureCount> {
    let mut counts = BTreeMap::new();
    for cause in outcomes.iter().filter_map(|outcome| outcome.result.as_ref().err()) {
        *counts.entry(cause.clone()).or_default() += 1;
    }
    let mut failures =
        Vec::from_iter(counts.into_iter().map(|(cause, count)| FailureCount { cause, count }));
    failures.sort_by_key(|failure| Reverse(failure.count));
    failures
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn answered(turn: u32, arrivals: &[u64], prompt: u64, cached: Option<u64>) -> Outcome {
        let arrivals = Vec::from_iter(arrivals.iter().copied().map(Duration::from_millis));
        let measured = Measured {
            end: arrivals[arrivals.len() - 1],
            prompt_tokens: Some(prompt),
            cached_tokens: cached,
            // Two tokens shared a chunk.
            completion_tokens: Some(arrivals.len() as u64 + 1),
            arrivals,
        };
        Outcome { turn, result: Ok(measured) }
    }

    #[test]
    fn turns_are_counted_apart_and_failures_by_cause() {
        let failed = |why: &str| Outcome { turn: 0, result: Err(RequestError::Broken(why.into())) };
        let outcomes = [
            answered(0, &[500, 510, 540], 100, None),
            answered(1, &[20, 40, 60], 130, Some(96)),
            answered(2, &[40], 160, Some(128)),
            failed("a"),
            failed("b"),
            failed("b"),
        ];
        let load = Load {
            clients: 4,
            chats: Some(4),
            turns: 3,
            prompt_tokens: 100,
            turn_tokens: 20,
            system_tokens: 0,
            new_tokens: 4,
            temperature: 0.0,
            seed: Some(1),
        };
        let settings = ChatSettings {
            model: "m".into(),
            temperature: 0.0,
            ignore_eos: true,
            include_usage: true,
        };
        let url = "a:1".parse().unwrap();
        let report = ServeReport::new(&url, settings, load, &outcomes, Duration::from_secs(2));

        let figures = json!(report);
        for (key, expected) in [
            ("/requests_per_s", json!(1.5)),
            ("/output_tokens_per_s", json!(5.0)),
            ("/short_answers", json!(1)),
            ("/prompt_tokens", json!(390)),
            ("/cached_tokens", json!(224)),
            ("/first_token_ms/median", json!(40.0)),
            ("/first_turns/cached_tokens", json!(null)),
            ("/first_turns/first_token_ms/median", json!(500.0)),
            ("/later_turns/first_token_ms/median", json!(30.0)),
            ("/between_tokens_ms/mean", json!(20.0)),
            ("/between_tokens_ms/max", json!(30.0)),
            ("/request_ms/max", json!(540.0)),
            ("/failures/1", json!({"cause": "the stream broke: a", "count": 1})),
        ] {
            assert_eq!(figures.pointer(key), Some(&expected), "{key}");
        }
        let error = report.check().unwrap_err().to_string();
        assert_eq!(error, "3 of 6 requests failed, 2 of them because the stream broke: b");
    }
}
