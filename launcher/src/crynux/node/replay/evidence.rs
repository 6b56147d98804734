//! Turns the delegate's answer to a task into evidence.

use std::fs;
use std::time::Duration;

use serde_json::Value;

use super::kept::Evidence;
use crate::crynux::node::examine::{Candidate, Work};
use crate::crynux::node::placement::Observation;
use crate::crynux::verify::{Agreement, Conditions, Score};
use crate::crynux::wire::TaskFrame;

/// A native task waits for a replay's prefill, so that must not be long.
const MAX_PROMPT_TOKENS: usize = 16_384;
/// Tasks choose some of the names, which go into the records.
const MAX_FEATURE_BYTES: usize = 4096;

/// An LLM task's result, as the stock worker has left it.
pub struct StockText {
    score: Score,
    /// In each row.
    pub tokens: usize,
}

impl StockText {
    pub fn read(task: &TaskFrame) -> Option<Self> {
        let bytes = fs::read(task.output_dir.as_ref()?.join("0.json")).ok()?;
        let result: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let rows = result["choices"].as_array().map_or(1, Vec::len).max(1);
        let tokens = result["usage"]["completion_tokens"].as_u64().unwrap_or(0) as usize / rows;
        Some(Self { score: Score::of_text(&bytes), tokens })
    }
}

/// A task that the delegate has run with success.
pub struct Answered<'a> {
    pub task: &'a TaskFrame,
    pub candidate: &'a Candidate,
    pub time: Duration,
    pub text: Option<StockText>,
    pub observation: Observation,
}

impl Answered<'_> {
    /// The error says why a replay of it would prove nothing.
    pub fn into_evidence(
        self,
        conditions: &Conditions,
        agreement: &Agreement,
        needed_tokens: usize,
    ) -> Result<Evidence, String> {
        let Self { task, candidate, time, text, observation } = self;
        if agreement.features.names().map(str::len).sum::<usize>() > MAX_FEATURE_BYTES {
            return Err("it has too many arguments".into());
        }
        let (score, tokens) = match (&candidate.work, &task.output_dir) {
            (Work::Text(_, prepared), _) if prepared.job().prompt.len() > MAX_PROMPT_TOKENS => {
                return Err(format!("prompts over {MAX_PROMPT_TOKENS} tokens are not replayed"));
            }
            (Work::Images(..), _) if !observation.is_own_result => {
                return Err("the stock worker may have kept an earlier task's scheduler".into());
            }
            (Work::Images(request, _), Some(folder)) => (
                Score::of_images_in(folder, request.images)?,
                Agreement::tokens_of_images(request.images, needed_tokens),
            ),
            _ => text.map(|it| (it.score, it.tokens)).ok_or("the stock worker left no 0.json")?,
        };
        if score.is_blank() {
            return Err("its images are black".into());
        }
        let (task, features) = (agreement.task.clone(), agreement.features.clone().after(tokens));
        Ok(Evidence {
            conditions: conditions.clone(),
            agreement: Agreement { task, result: format!("{score:.16}"), tokens, features },
            score,
            stock_time: time,
            was_loaded: observation.was_loaded,
        })
    }
}
