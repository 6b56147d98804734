//! From a task to a job, and from the job's tokens back to a result.

use crynux_protocol::job::{Job, Token};

use super::{
    Choice, FinishReason, LlmResult, LlmTask, Message, TaskError, Usage, generation, images,
};
use crate::crynux::release::Stopping;
use crate::text::generation::{GenerationDefaults, PreparedJob, StopCriteria, TokenizedPrompt};
use crate::text::llm::PrepareError;
use crate::text::prompt::python::is_space;
use crate::text::prompt::{
    ChatTemplates, Encoded, Entries, MAX_PROMPT_BYTES, TemplateInput, Tokenizer,
};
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
    let (tools, tool_choice) = (task.tools.as_deref(), task.tool_choice);
    let arguments = &task.effective_template_args().cloned().collect::<Vec<_>>();
    let now = chrono::Local::now().naive_local();
    Ok(templates.render(&TemplateInput { messages, tools, tool_choice, arguments, now })?)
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
        let stop_criteria = match task.release.stopping {
            Stopping::TokenizerEos => {
                StopCriteria::new(strings, &params, defaults, tokenizer, &prompt.tokens)?
            }
            Stopping::AnyEosOrString => {
                StopCriteria::on_decoded_text(strings, &params, defaults, tokenizer)?
            }
        };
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
        let prompt = &self.job().prompt;
        let first =
            rows.first().ok_or_else(|| TaskError::execution("the job returned no sequence"))?;
        let prompt_tokens = match &self.searched_prompt {
            Some(searched) => search_prompt_end(searched, &[prompt, &first[..]].concat())
                .unwrap_or(searched.len()),
            None => prompt.len(),
        };
        let mut result = LlmResult { model: self.model.clone(), ..LlmResult::default() };
        let mut completion_tokens = 0;
        for row in rows.iter().take(self.max_choices) {
            self.add_choice(&mut result, row, prompt_tokens, tokenizer)?;
            // What follows a stop string counts as padding.
            completion_tokens += (prompt.len() + row.len()).saturating_sub(prompt_tokens);
        }
        let total_tokens = prompt_tokens + completion_tokens;
        Ok(LlmResult { usage: Usage { prompt_tokens, completion_tokens, total_tokens }, ..result })
    }

    fn add_choice(
        &self,
        result: &mut LlmResult,
        row: &[Token],
        prompt_tokens: usize,
        tokenizer: &Tokenizer,
    ) -> Result<(), TaskError> {
        let (job, criteria) = (self.job(), self.request.stop_criteria.as_ref());
        let mut sequence = [&job.prompt, row].concat();
        let stop = criteria.and_then(|criteria| criteria.stopped_length(job, row));
        match (self.stopping, stop.map(|length| job.prompt.len() + length)) {
            (Stopping::TokenizerEos, Some(end)) => sequence.truncate(end),
            // Without an EOS token transformers pads no row, and a stopped one goes on.
            (Stopping::AnyEosOrString, Some(end)) if !job.eos_tokens.is_empty() => {
                sequence[end..].fill(job.pad_token);
            }
            _ => {}
        }
        let completion = sequence.get(prompt_tokens..).unwrap_or_default();
        let text = tokenizer.decode(completion).map_err(TaskError::execution)?;
        let cut = criteria.and_then(|criteria| criteria.cut(&text));

        let is_own_eos = completion.last().is_some_and(|&it| Some(it) == tokenizer.eos_token());
        let (met_stop_string, is_eos) = match self.stopping {
            Stopping::TokenizerEos => (stop.is_some(), is_own_eos),
            Stopping::AnyEosOrString => {
                (cut.is_some(), completion.last().is_some_and(|it| job.eos_tokens.contains(it)))
            }
        };
        result.met_stop_string |= met_stop_string;
        result.ended_on_other_eos |= !met_stop_string && is_eos != is_own_eos;
        let stopped = met_stop_string || is_eos;
        result.choices.push(Choice {
            finish_reason: if stopped { FinishReason::Stop } else { FinishReason::Length },
            content: text[..cut.unwrap_or(text.len())].trim_matches(is_space).into(),
        });
        Ok(())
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
