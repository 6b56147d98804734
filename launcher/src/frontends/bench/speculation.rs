//! Speculative decoding's speed, beside that of plain steps on the same engine.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::draft::{DrafterKind, MAX_DRAFTS, Speculation};
use crynux_protocol::job::Token;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::workload::Timing;
use super::{BenchError, Workload, median};
use crate::engine::{Completion, DraftCounts, Engine, Model};

/// The benchmark's model, planned to speculate.
pub struct Speculating {
    pub model: Arc<Model>,
    /// The share of scripted drafts that are right, if they replace the other sources.
    pub scripted_drafts: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct SpeculationReport {
    #[serde(serialize_with = "Speculation::serialize_as_text")]
    pub speculate: Speculation,
    pub source: ReportedSource,
    pub scripted_drafts: Option<f64>,
    /// Over all timed runs.
    #[serde(flatten)]
    pub drafts: DraftCounts,
    pub plain_tokens_per_s: f64,
    pub speed_up: f64,
    /// From one of a task's passes to its next, so with drafting and the launcher's round trip.
    pub pass_ms: f64,
    pub plain_step_ms: f64,
    pub tokens_per_pass: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReportedSource {
    Scripted,
    LookUp,
    PredictionHead,
    DraftModel,
}

impl Speculating {
    /// Times `plain`, and then the same model with speculation, whose timing is returned.
    pub(super) fn measure(
        &self,
        engine: &Engine,
        plain: &Arc<Model>,
        workload: Workload,
    ) -> Result<(Timing, SpeculationReport), BenchError> {
        workload.check(&self.model)?;
        let answers = answers_of(workload.complete(engine, plain, None)?);
        let plain_tokens_per_s = workload.median_of_warm_runs(engine, plain)?.tokens_per_s;
        let scripts = self.scripted_drafts.map(|right| self.scripts(&answers, right));
        self.warm_up(engine, workload, &answers, scripts.as_deref())?;

        let (mut timings, mut pass_times, mut drafts) = (vec![], vec![], DraftCounts::default());
        let decoded = f64::from(workload.tasks) * f64::from(workload.new_tokens - 1);
        let per_pass = |tokens: f64, accepted: u64| tokens / (tokens - accepted as f64).max(1.0);
        let ms_per_token = |rate: f64| 1e3 * f64::from(workload.tasks) / rate;
        for _ in 0..workload.runs {
            let done = workload.complete(engine, &self.model, scripts.as_deref())?;
            let timing = Timing::of(&done)?;
            let own = done.iter().fold(DraftCounts::default(), |sum, task| sum.plus(task.drafts));
            check_tokens(&answers_of(done), &answers)?;
            let tokens_per_pass = per_pass(decoded, own.accepted_tokens);
            pass_times.push(tokens_per_pass * ms_per_token(timing.tokens_per_s));
            timings.push(timing);
            drafts = drafts.plus(own);
        }
        let timing = Timing::median(&timings);
        let report = SpeculationReport {
            speculate: self.model.plan().speculation,
            source: self.source(),
            scripted_drafts: self.scripted_drafts,
            drafts,
            plain_tokens_per_s,
            speed_up: timing.tokens_per_s / plain_tokens_per_s,
            pass_ms: median(pass_times),
            plain_step_ms: ms_per_token(plain_tokens_per_s),
            tokens_per_pass: per_pass(decoded * f64::from(workload.runs), drafts.accepted_tokens),
        };
        Ok((timing, report))
    }

    /// A graph is captured for each power of two of positions, and `auto` may choose other lengths
    /// in every run. Right drafts lead it to the longest pass, and short answers to the others.
    fn warm_up(
        &self,
        engine: &Engine,
        workload: Workload,
        answers: &[Vec<Token>],
        scripts: Option<&[Vec<Token>]>,
    ) -> Result<(), BenchError> {
        let lengths = (0..=(MAX_DRAFTS + 1).ilog2()).map(|power| 1 + (1 << power));
        for length in lengths.chain([workload.new_tokens]) {
            let short = Workload { new_tokens: length.min(workload.new_tokens), ..workload };
            short.complete_cached(engine, &self.model, scripts.map(|_| answers))?;
        }
        workload.complete(engine, &self.model, scripts).map(drop)
    }

    fn scripts(&self, answers: &[Vec<Token>], right: f64) -> Vec<Vec<Token>> {
        let vocab = self.model.description().vocab as Token;
        answers.iter().enumerate().map(|(task, it)| script(it, task, right, vocab)).collect()
    }

    fn source(&self) -> ReportedSource {
        match (self.scripted_drafts, self.model.plan().drafter_kind()) {
            (Some(_), _) => ReportedSource::Scripted,
            (None, Some(DrafterKind::PredictionHead)) => ReportedSource::PredictionHead,
            (None, Some(DrafterKind::Model)) => ReportedSource::DraftModel,
            (None, None) => ReportedSource::LookUp,
        }
    }
}

fn answers_of(tasks: Vec<Completion>) -> Vec<Vec<Token>> {
    tasks.into_iter().flat_map(|task| task.rows).collect()
}

/// Keeps each token with probability `right`, by a hash of its task and position.
fn script(answer: &[Token], task: usize, right: f64, vocab: Token) -> Vec<Token> {
    let draft = |(position, &token): (usize, &Token)| {
        let [a, b, c, d, ..]: [u8; 32] = Sha256::digest(format!("{task} {position}")).into();
        let draw = f64::from(u32::from_le_bytes([a, b, c, d])) / 2f64.powi(32);
        if draw < right { token } else { (token + 1) % vocab }
    };
    answer.iter().enumerate().map(draft).collect()
}

fn check_tokens(answers: &[Vec<Token>], plain: &[Vec<Token>]) -> Result<(), BenchError> {
    let Some(task) = answers.iter().zip(plain).position(|(one, other)| one != other) else {
        return Ok(());
    };
    let token = answers[task].iter().zip(&plain[task]).take_while(|(one, other)| one == other);
    Err(BenchError::SpeculationDiffers { task, token: token.count() })
}

impl fmt::Display for SpeculationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { speculate, plain_tokens_per_s, speed_up, pass_ms, plain_step_ms, .. } = self;
        let DraftCounts { drafted_tokens, accepted_tokens } = self.drafts;
        let others = if *speculate == Speculation::Auto { "look-up and " } else { "" };
        let source = match self.source {
            ReportedSource::Scripted => {
                format!("scripted, {:.0}% right", self.scripted_drafts.unwrap_or(0.0) * 100.0)
            }
            ReportedSource::LookUp => "from look-up".into(),
            ReportedSource::PredictionHead => format!("from {others}a random prediction head"),
            ReportedSource::DraftModel => format!("from {others}a random draft model"),
        };
        writeln!(
            f,
            "plain    {plain_tokens_per_s:8.1} tokens/s  --speculate {speculate} gives the same \
             tokens, {speed_up:.2} times as fast"
        )?;
        writeln!(
            f,
            "pass     {pass_ms:8.2} ms        {:.2} times a plain step, for {:.2} tokens",
            pass_ms / plain_step_ms,
            self.tokens_per_pass
        )?;
        write!(f, "drafts   {drafted_tokens:8} tokens    {source}; {accepted_tokens} accepted")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_right_as_often_as_asked() {
        let answer = Vec::from_iter((0..10_000).map(|position| position % 7));
        let right = |task, share| {
            let drafts = script(&answer, task, share, 7);
            assert!(drafts.iter().all(|&draft| draft < 7));
            Vec::from_iter(drafts.iter().zip(&answer).map(|(draft, token)| draft == token))
        };
        let count = |share| right(0, share).into_iter().filter(|&is_right| is_right).count();
        assert_eq!([count(0.0), count(1.0)], [0, 10_000]);
        assert!((6850..7150).contains(&count(0.7)));
        assert_ne!(right(0, 0.7), right(1, 0.7));
    }

    #[test]
    fn the_first_token_that_differs_is_named() {
        let plain = [vec![1, 2], vec![3, 4, 5]];
        assert!(check_tokens(&plain, &plain).is_ok());
        let error = check_tokens(&[vec![1, 2], vec![3, 4, 6]], &plain);
        assert!(matches!(error, Err(BenchError::SpeculationDiffers { task: 1, token: 2 })));
    }
}
