//! From a task to a job, and from the job's tokens back to a result.

use std::sync::Arc;

use chrono::{Local, NaiveDateTime};
use crynux_protocol::job::{Job, Token};

use super::stop::Stops;
use super::{
    Choice, FinishReason, GenerationDefaults, LlmResult, LlmTask, Message, Origin, TaskError,
    Usage, generation, images,
};
use crate::engine::{Request, StopCondition};
use crate::text::prompt::{
    ChatError, ChatTemplates, Conversation, Encoded, Entries, MAX_PROMPT_BYTES, TemplateError,
    Tokenizer,
};
use crate::text::reply::answer_text;
use crate::text::vision_input::{PendingImages, Processor, PromptError};

/// Which of the stock worker's executors to match. They tokenise and pad differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    /// One card or a device map.
    Classic,
    TensorParallel,
}

#[derive(Clone, Debug)]
pub struct Prepared {
    pub job: Job,
    pub origin: Origin,
    /// While the job has only the sizes of its pictures.
    pending: Option<Arc<PendingImages>>,
    model: String,
    /// The prompt without special tokens, where the classic executor would search for it.
    sought: Option<Vec<Token>>,
    stops: Option<Stops>,
    /// How many rows the result shows.
    shown: usize,
}

pub fn prepare(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    defaults: &GenerationDefaults,
    executor: Executor,
) -> Result<Prepared, TaskError> {
    prepare_at(task, tokenizer, defaults, executor, Local::now().naive_local())
}

/// Like [`prepare`], with the local time that the chat template sees.
pub fn prepare_at(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    defaults: &GenerationDefaults,
    executor: Executor,
    now: NaiveDateTime,
) -> Result<Prepared, TaskError> {
    let text = prompt_text(task, tokenizer, now)?;
    let Encoded { plain, with_special } = tokenizer.encode(&text).map_err(TaskError::execution)?;
    if plain.is_empty() {
        return Err(TaskError::execution("the prompt is empty"));
    }
    let (prompt, sought) = match (task.origin, executor) {
        (Origin::Crynux, Executor::Classic) => (with_special, Some(plain)),
        (Origin::Prompt, _) if tokenizer.chat_templates().is_none() => (with_special, None),
        _ => (plain, None),
    };
    let fallback_pad = tokenizer.eos_token().filter(|_| executor == Executor::TensorParallel);
    let stops = Stops::of(task, defaults, tokenizer, &prompt)?;
    let mut job = generation::job(task, defaults, prompt, fallback_pad)?;
    end_turns(&mut job, task, tokenizer);
    Ok(Prepared {
        job,
        origin: task.origin,
        pending: None,
        model: task.model.clone(),
        sought,
        stops,
        shown: usize::MAX,
    })
}

/// For a task with images, which both executors treat alike. They are not decoded yet.
pub fn prepare_with_processor(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    defaults: &GenerationDefaults,
    processor: &Processor,
    most_tokens: usize,
) -> Result<Prepared, TaskError> {
    let templates = processor.chat_templates();
    let templates = templates
        .ok_or_else(|| TaskError::execution("the model's processor has no chat template"))?;
    let files = images::files(task)?;
    let messages: Vec<_> = task.messages.iter().map(|it| it.for_processor(task.origin)).collect();
    let text = render(templates, task, &messages, Local::now().naive_local())?;
    let (prompt, images) = processor.prompt(&text, files, most_tokens)?;
    let (images, pending) = images.map(|(images, pending)| (images, pending.into())).unzip();
    let stops = Stops::of(task, defaults, tokenizer, &prompt)?;
    let mut job = Job { images, ..generation::job(task, defaults, prompt, tokenizer.eos_token())? };
    end_turns(&mut job, task, tokenizer);
    Ok(Prepared {
        job,
        origin: task.origin,
        pending,
        model: task.model.clone(),
        sought: None,
        stops,
        shown: usize::MAX,
    })
}

/// A chat template ends a turn with the tokenizer's end token, whatever the generation config
/// lists. The stock worker runs past it.
fn end_turns(job: &mut Job, task: &LlmTask, tokenizer: &Tokenizer) {
    let token = tokenizer.eos_token().filter(|_| task.origin == Origin::Prompt);
    job.eos_tokens.extend(token.filter(|token| !job.eos_tokens.contains(token)));
}

fn render(
    templates: &ChatTemplates,
    task: &LlmTask,
    messages: &[Entries],
    now: NaiveDateTime,
) -> Result<String, TaskError> {
    let (tools, arguments) = (task.tools.as_deref(), &task.template_args);
    templates.render(&Conversation { messages, tools, arguments, now }).map_err(|error| match error
    {
        ChatError::Template(TemplateError::Raised { .. }) => {
            TaskError::execution(error).summarised("the chat template refuses the conversation")
        }
        error => TaskError::execution(error),
    })
}

fn prompt_text(
    task: &LlmTask,
    tokenizer: &Tokenizer,
    now: NaiveDateTime,
) -> Result<String, TaskError> {
    if task.messages.is_empty() {
        return Err(TaskError::execution("messages is empty"));
    }
    if let Some(templates) = tokenizer.chat_templates() {
        let messages: Vec<_> =
            task.messages.iter().map(Message::for_template).collect::<Result<_, _>>()?;
        return render(templates, task, &messages, now);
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

impl Prepared {
    /// For a task without images on a vision model, where the classic executor's pipeline drops
    /// every row but the first.
    pub fn on_vision_model(self, image_token: Token) -> Result<Self, TaskError> {
        match self.job.prompt.iter().filter(|&&token| token == image_token).count() {
            0 => Ok(Self { shown: if self.sought.is_some() { 1 } else { self.shown }, ..self }),
            tokens => Err(PromptError::Unmatched { tokens, images: 0 }.into()),
        }
    }

    /// For a task that runs at once.
    pub fn with_decoded_images(mut self) -> Result<Self, TaskError> {
        if let (Some(pending), Some(images)) = (self.pending.take(), &mut self.job.images) {
            images.pictures = pending.decode()?;
        }
        Ok(self)
    }

    /// For one that may wait, whose images stay encoded until its turn.
    pub fn with_checked_images(self) -> Result<Self, TaskError> {
        self.pending.iter().try_for_each(|pending| pending.check())?;
        Ok(self)
    }

    /// What the engine needs. The pixels go with it, so this is called once.
    pub fn take_request(&mut self) -> Request {
        let (stop_condition, kept) = (self.stop_condition(), self.job.without_pixels());
        let pictures = self.pending.take().map(PendingImages::into_source);
        Request { job: std::mem::replace(&mut self.job, kept), stop_condition, pictures }
    }

    /// With stop strings: takes each step's tokens, and says when the job has given enough.
    pub fn stop_condition(&self) -> Option<StopCondition> {
        Some(Box::new(self.stops.as_ref()?.watch(&self.job)))
    }

    /// `rows` are the new tokens, all of one length: rows that ended early are filled with the pad token.
    pub fn result(
        &self,
        rows: &[Vec<Token>],
        tokenizer: &Tokenizer,
    ) -> Result<LlmResult, TaskError> {
        let sequence = |row: &[Token]| [&self.job.prompt, row].concat();
        let first =
            rows.first().ok_or_else(|| TaskError::execution("the job returned no sequence"))?;
        let prompt_tokens = match &self.sought {
            Some(sought) => search_prompt_end(sought, &sequence(first)).unwrap_or(sought.len()),
            None => self.job.prompt.len(),
        };
        let mut choices = Vec::new();
        let mut completion_tokens = 0;
        for row in rows.iter().take(self.shown) {
            let stop = self.stops.as_ref().and_then(|stops| stops.length(&self.job, row));
            let kept = stop.unwrap_or(row.len());
            let sequence = sequence(&row[..kept]);
            let completion = sequence.get(prompt_tokens..).unwrap_or_default();
            let stopped = stop.is_some()
                || row.last().is_some_and(|&last| Some(last) == tokenizer.eos_token());
            // What follows a stop string counts as padding.
            completion_tokens += completion.len() + row.len() - kept;
            choices.push(Choice {
                finish_reason: if stopped { FinishReason::Stop } else { FinishReason::Length },
                content: answer_text(tokenizer, completion).map_err(TaskError::execution)?,
            });
        }
        let usage = Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
        };
        Ok(LlmResult { model: self.model.clone(), choices, usage })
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
