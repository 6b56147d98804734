//! Turns the delegate's answer to a task into evidence.

use std::fs;

use serde_json::Value;

use super::delegate_cache::Observation;
use super::kept::Evidence;
use crate::crynux::node::examine::{Candidate, Work};
use crate::crynux::node::inference::Delegated;
use crate::crynux::verify::{Agreement, Score};
use crate::crynux::wire::TaskFrame;

/// A prefill cannot be interrupted, so a replay must not start a long one.
const MAX_PROMPT_TOKENS: usize = 8192;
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

pub struct Answered<'a> {
    pub task: &'a TaskFrame,
    pub candidate: &'a Candidate,
    pub delegated: &'a Delegated,
    pub text: Option<StockText>,
    pub observation: Observation,
}

impl Answered<'_> {
    /// The error says why a replay of it would prove nothing.
    pub fn into_evidence(self, needed_tokens: usize) -> Result<Evidence, String> {
        let Self { task, candidate, delegated, text, observation } = self;
        let (conditions, claimed) = candidate.claim.clone().ok_or("it cannot be compared")?;
        if let Some(field) = candidate.reply.differing_field(&delegated.reply) {
            return Err(format!("the stock worker's reply differs from ours in {field:.80}"));
        }
        if claimed.features.names().map(str::len).sum::<usize>() > MAX_FEATURE_BYTES {
            return Err("the latest task has too many arguments".into());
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
            return Err("the stock worker's latest images were black".into());
        }
        Ok(Evidence {
            conditions,
            agreement: Agreement { tokens, features: claimed.features.after(tokens), ..claimed },
            score,
            stock_time: delegated.time,
            was_loaded: observation.was_loaded,
        })
    }
}
