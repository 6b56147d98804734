//! Where a task's stop strings end its rows.
//!
//! The ranks know no text, so they decode a stopped row until every row has ended. No row's tokens
//! depend on another's, so padding it afterwards gives what transformers gives.

use crynux_protocol::job::{Job, Token};

use crate::crynux::task::{GenerationDefaults, LlmTask, TaskError};
use crate::text::prompt::Tokenizer;
use crate::text::reply::StopStrings;

const MAX_STRINGS: usize = 256;
const MAX_STRING_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Stops(StopStrings);

/// The task's stop strings, else the model's. The stock worker fails on any, even an empty list.
pub fn stop_strings(
    task: &LlmTask,
    model: &GenerationDefaults,
) -> Result<Option<Vec<String>>, TaskError> {
    match (&task.generation_config.stop_strings, model.get("stop_strings")) {
        (Some(strings), _) => Ok(Some(strings.clone())),
        (None, Ok(Some(only))) => Ok(Some(vec![only])),
        (None, _) => model.get("stop_strings"),
    }
}

impl Stops {
    pub(crate) fn of(
        task: &LlmTask,
        model: &GenerationDefaults,
        tokenizer: &Tokenizer,
        prompt: &[Token],
    ) -> Result<Option<Self>, TaskError> {
        let strings = stop_strings(task, model)?.unwrap_or_default();
        if strings.is_empty() {
            return Ok(None);
        }
        if model.under(task.generation_config.num_beams, "num_beams")?.is_some_and(|n| n != 1) {
            return Err(TaskError::unsupported("stop_strings with num_beams other than 1"));
        }
        if strings.len() > MAX_STRINGS || strings.iter().any(|it| it.len() > MAX_STRING_BYTES) {
            return Err(TaskError::unsupported(format_args!(
                "having over {MAX_STRINGS} stop_strings, or one over {MAX_STRING_BYTES} bytes,"
            )));
        }
        Ok(Some(Self(StopStrings::after(prompt, strings, tokenizer.speller()))))
    }

    /// Takes each step's tokens, and says when every row has met a string or an end token.
    pub(crate) fn watch(&self, job: &Job) -> impl FnMut(&[Token]) -> bool + Send + use<> {
        let (mut open, eos_tokens) = (vec![Some(self.0.clone()); job.rows], job.eos_tokens.clone());
        move |tokens| {
            for (row, &token) in open.iter_mut().zip(tokens) {
                row.take_if(|row| eos_tokens.contains(&token) || row.stops_at(token));
            }
            open.iter().all(Option::is_none)
        }
    }

    /// How many of a row's tokens come up to its stop, if a string ended it.
    pub(crate) fn length(&self, job: &Job, row: &[Token]) -> Option<usize> {
        let end = row.iter().position(|token| job.eos_tokens.contains(token));
        let mut strings = self.0.clone();
        let live = &row[..end.map_or(row.len(), |end| end + 1)];
        live.iter().position(|&token| strings.stops_at(token)).map(|last| last + 1)
    }
}
