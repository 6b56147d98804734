//! From a task to a job, and from the job's tokens back to a result.

use crynux_protocol::job::{Job, Token};

use super::{
    Choice, FinishReason, LlmResult, LlmTask, Message, TaskError, Usage, generation, images,
};
use crate::crynux::release::Stopping;
use crate::text::generation::{GenerationDefaults, PreparedJob, StopCriteria, TokenizedPrompt};
use crate::text::llm::PrepareError;
use crate::text::prompt::{
    ChatTemplates, Conversation, Encoded, Entries, MAX_PROMPT_BYTES, Tokenizer,
};
use crate::text::reply::decode_completion;
use crate::text::vision_input::Processor;

/// Which of the stock worker's executors to match. They tokenise and pad differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    /// One card or a device map.
    Classic,
    TensorParallel,
}

#[derive(Clone, Debug)]
pub struct PreparedLlmTask {
    pub request: PreparedJob,
    model: String,
    stopping: Stopping,
    /// The prompt without special tokens, if the classic executor would search the output for it.
    searched_prompt: Option<Vec<Token>>,
    /// How many rows the result shows at most.
    max_choices: usize,
}

/// Prepares a task without images.
pub fn prepare(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    defaults: &GenerationDefaults,
    executor: Executor,
) -> Result<PreparedLlmTask, TaskError> {
    let text = prompt_text(task, tokenizer)?;
    let Encoded { plain, with_special } = tokenizer.encode(&text).map_err(PrepareError::from)?;
    if plain.is_empty() {
        return Err(PrepareError::EmptyPrompt.into());
    }
    let (prompt, searched_prompt, fallback_pad) = match executor {
        // This doubles a BOS token that the template has written.
        Executor::Classic => (with_special, Some(plain), None),
        Executor::TensorParallel => (plain, None, tokenizer.eos_token()),
    };
    let prepared = PreparedLlmTask::new(task, prompt.into(), tokenizer, defaults, fallback_pad)?;
    Ok(PreparedLlmTask { searched_prompt, ..prepared })
}

/// Prepares a task with images, which both executors treat alike. The images are not decoded yet.
pub fn prepare_with_processor(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    defaults: &GenerationDefaults,
    processor: &Processor,
    max_tokens: usize,
) -> Result<PreparedLlmTask, TaskError> {
    let templates = processor.chat_templates().ok_or(PrepareError::NoProcessorTemplate)?;
    let files = images::files(task)?;
    let messages: Vec<_> = task.messages.iter().map(Message::for_processor).collect();
    let text = render(templates, task, &messages)?;
    let (tokens, images) = processor.prompt(&text, files, max_tokens)?;
    let prompt = TokenizedPrompt { tokens, images };
    PreparedLlmTask::new(task, prompt, tokenizer, defaults, tokenizer.eos_token())
}

fn render(
    templates: &ChatTemplates,
    task: &LlmTask,
    messages: &[Entries],
) -> Result<String, TaskError> {
    let (tools, arguments) = (task.tools.as_deref(), &task.template_args);
    let now = chrono::Local::now().naive_local();
    Ok(templates.render(&Conversation { messages, tools, arguments, now })?)
}

fn prompt_text(task: &LlmTask, tokenizer: &Tokenizer) -> Result<String, TaskError> {
    if task.messages.is_empty() {
        return Err(TaskError::execution("messages is empty"));
    }
    if let Some(templates) = tokenizer.chat_templates() {
        let messages: Vec<_> =
            task.messages.iter().map(Message::for_template).collect::<Result<_, _>>()?;
        return render(templates, task, &messages);
    }
    let line = |message: &Message| message.text().map(Option::unwrap_or_default);
    let text = task.messages.iter().map(line).collect::<Result<Vec<_>, _>>()?.join("\n");
    if text.len() > MAX_PROMPT_BYTES {
        return Err(TaskError::unsupported(format_args!(
            "a prompt over {} MiB",
            MAX_PROMPT_BYTES >> 20
        )));
    }
    Ok(text)
}

impl PreparedLlmTask {
    /// The stock worker runs past the tokenizer's EOS token unless the generation config lists it.
    fn new(
        task: &LlmTask,
        prompt: TokenizedPrompt,
        tokenizer: &Tokenizer,
        defaults: &GenerationDefaults,
        fallback_pad: Option<Token>,
    ) -> Result<Self, TaskError> {
        let params = generation::sampling_params(task, defaults)?;
        let strings = task.generation_config.stop_strings.as_deref();
        let stop_criteria =
            StopCriteria::new(strings, &params, defaults, tokenizer, &prompt.tokens)?;
        let mut request = PreparedJob::new(prompt, &params, defaults, fallback_pad)?;
        request.stop_criteria = stop_criteria;
        Ok(Self {
            request,
            model: task.model.clone(),
            stopping: task.release.stopping,
            searched_prompt: None,
            max_choices: usize::MAX,
        })
    }

    pub fn job(&self) -> &Job {
        &self.request.job
    }

    /// On a vision model, the classic executor's pipeline drops every row but the first of a task
    /// without images.
    pub(super) fn on_vision_model(self) -> Self {
        Self {
            max_choices: if self.searched_prompt.is_some() { 1 } else { self.max_choices },
            ..self
        }
    }

    /// `rows` are the new tokens, all of one length: rows that ended early are filled with the pad
    /// token.
    pub fn result(
        &self,
        rows: &[Vec<Token>],
        tokenizer: &Tokenizer,
    ) -> Result<LlmResult, TaskError> {
        let (job, stop_criteria) = (self.job(), self.request.stop_criteria.as_ref());
        let sequence = |row: &[Token]| [&job.prompt, row].concat();
        let first =
            rows.first().ok_or_else(|| TaskError::execution("the job returned no sequence"))?;
        let prompt_tokens = match &self.searched_prompt {
            Some(prompt) => search_prompt_end(prompt, &sequence(first)).unwrap_or(prompt.len()),
            None => job.prompt.len(),
        };
        let mut choices = Vec::new();
        let (mut completion_tokens, mut met_stop_string, mut ended_on_other_eos) =
            (0, false, false);
        for row in rows.iter().take(self.max_choices) {
            let stop = stop_criteria.and_then(|criteria| criteria.stopped_length(job, row));
            let kept = stop.unwrap_or(row.len());
            let sequence = sequence(&row[..kept]);
            let completion = sequence.get(prompt_tokens..).unwrap_or_default();
            let is_own_eos = row.last().is_some_and(|&last| Some(last) == tokenizer.eos_token());
            let is_eos = match self.stopping {
                Stopping::TokenizerEos => is_own_eos,
                Stopping::AnyEosOrString => {
                    row.last().is_some_and(|it| job.eos_tokens.contains(it))
                }
            };
            let stopped = stop.is_some() || is_eos;
            met_stop_string |= stop.is_some();
            ended_on_other_eos |= stop.is_none() && is_eos != is_own_eos;
            // What follows a stop string counts as padding.
            completion_tokens += completion.len() + row.len() - kept;
            choices.push(Choice {
                finish_reason: if stopped { FinishReason::Stop } else { FinishReason::Length },
                content: decode_completion(tokenizer, completion).map_err(TaskError::execution)?,
            });
        }
        let usage = Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
        };
        Ok(LlmResult {
            model: self.model.clone(),
            choices,
            usage,
            met_stop_string,
            ended_on_other_eos,
        })
    }
}

/// Where the classic executor believes the prompt ends. It is one token early when a doubled BOS
/// meets a repeated last token, and the result must show the same mistake.
fn search_prompt_end(prompt: &[Token], sequence: &[Token]) -> Option<usize> {
    let start = sequence.iter().position(|token| Some(token) == prompt.first())?;
    let last =
        (start + prompt.len() - 1..sequence.len()).find(|&at| sequence.get(at) == prompt.last())?;
    Some(last + 1)
}
