//! Runs a turn: from a message to its answer on the screen and in the history.

use std::future::poll_fn;

use anyhow::{Context, Result};
use tokio::runtime::{self, Runtime};

use super::history::{History, Turn};
use super::screen;
use crate::cli::answer_options::AnswerOptions;
use crate::cli::exit::Failure;
use crate::engine::{Engine, EngineError, Finish, Task, TaskEvent};
use crate::text::chat::{Message, Role};
use crate::text::generation::SamplingParams;
use crate::text::llm::Llm;
use crate::text::reply::{ReplyDecoder, ReplyDelta};
use crate::util::random_u64;
use crate::util::units::count;

/// The engine lowers it to what fits.
const UNLIMITED_TOKENS: u32 = u32::MAX;
const GREEDY: &str = "Decoding is greedy, so the answer will be the same. \
                      To sample, start the chat with --temperature 0.7, for example.";

pub struct Session<'a> {
    llm: &'a Llm,
    engine: &'a Engine,
    options: &'a AnswerOptions,
    history: History,
    /// The last message, if it got no answer.
    unanswered: Option<Message>,
    /// How often the last message has been asked again, which changes its seed.
    retries: u64,
    runtime: Runtime,
}

#[derive(Default)]
struct Reply {
    reasoning: String,
    content: String,
}

enum Ending {
    Finished(Finish),
    Stopped,
}

impl<'a> Session<'a> {
    pub fn new(llm: &'a Llm, engine: &'a Engine, options: &'a AnswerOptions) -> Result<Self> {
        let history = History { opening: options.conversation(), turns: Vec::new() };
        let runtime = runtime::Builder::new_current_thread().build()?;
        Ok(Self { llm, engine, options, history, unanswered: None, retries: 0, runtime })
    }

    pub fn takes_images(&self) -> Result<bool> {
        self.llm.check_has_tower()?;
        Ok(self.llm.chat_encoder()?.takes_images())
    }

    pub fn clear(&mut self) {
        self.history.turns.clear();
        self.unanswered = None;
    }

    /// Prints the answer as it comes, until it ends or `stop` does. After a [`Failure`] the engine
    /// will answer nothing more.
    pub fn ask(&mut self, question: Message, stop: impl Future<Output = ()>) -> Result<()> {
        self.retries = 0;
        self.run_turn(question, stop)
    }

    /// Replaces the last answer, which stays if no other comes.
    pub fn retry(&mut self, stop: impl Future<Output = ()>) -> Result<()> {
        self.retries += 1;
        if let Some(question) = self.unanswered.take() {
            return self.run_turn(question, stop);
        }
        if !self.history.turns.is_empty() && self.is_greedy()? {
            screen::note(GREEDY);
        }
        let last = self.history.turns.pop().context("there is no message to answer again")?;
        let outcome = self.run_turn(last.question.clone(), stop);
        if self.unanswered.take().is_some() {
            self.history.turns.push(last);
            screen::note("The earlier answer stays.");
        }
        outcome
    }

    fn is_greedy(&self) -> Result<bool> {
        let defaults = self.llm.generation_defaults()?;
        Ok(defaults.resolve(self.options.sampling(defaults)?.do_sample, "do_sample")? != Some(true))
    }

    fn run_turn(&mut self, question: Message, stop: impl Future<Output = ()>) -> Result<()> {
        self.unanswered = Some(question.clone());
        let (task, decoder) = self.submit(&question)?;
        let mut reply = Reply::default();
        let ending = self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = stop => Ok(Ending::Stopped),
                finish = reply.read(task, decoder) => finish.map(Ending::Finished),
            }
        });
        if ending.is_ok() || !reply.content.is_empty() {
            screen::answer("\n")?;
        }
        match ending? {
            Ending::Stopped if reply.content.is_empty() => return Ok(()),
            Ending::Finished(Finish::Context) => {
                tracing::warn!("the answer was cut off, since the context is full");
            }
            Ending::Finished(Finish::MaxNewTokens) => {
                tracing::info!("the answer was cut off at --max-new-tokens");
            }
            Ending::Stopped | Ending::Finished(Finish::Stop) => {}
        }
        let reasoning = Some(reply.reasoning).filter(|text| !text.is_empty());
        let answer = Message { reasoning, ..Message::text(Role::Assistant, reply.content) };
        self.history.turns.push(Turn { question, answer });
        self.unanswered = None;
        Ok(())
    }

    fn submit(&mut self, question: &Message) -> Result<(Task, ReplyDecoder)> {
        let (llm, defaults) = (self.llm, self.llm.generation_defaults()?);
        let max_new_tokens = self.options.max_new_tokens.unwrap_or(UNLIMITED_TOKENS);
        let (chat, left_out) = self.history.prompt(llm, question, max_new_tokens as usize)?;
        if chat.prompt.images.is_none() {
            llm.check_no_image_tokens(&chat.prompt.tokens)?;
        }
        let seed = self.options.seed.map(|seed| u64::from(seed) + self.retries);
        let params = SamplingParams {
            max_new_tokens: Some(max_new_tokens.into()),
            seed: seed.unwrap_or_else(random_u64),
            // A beam search could show nothing until its end.
            num_beams: Some(1),
            ..self.options.sampling(defaults)?
        };
        let (mut prepared, parser) = llm.prepare_chat(chat, &params)?;
        prepared.decode_images()?;
        let stops = defaults.stop_strings(None)?.unwrap_or_default().into();
        let decoder =
            ReplyDecoder::new(llm.tokenizer()?, &prepared.job.eos_tokens, Some(parser), stops);
        let task = self.engine.submit(&llm.model, prepared.take_request()).map_err(classified)?;
        if left_out > 0 {
            self.history.turns.drain(..left_out);
            tracing::warn!(
                "the context of {} tokens is full, so the model no longer sees the oldest {}",
                llm.model.plan().context,
                count(left_out, "turn")
            );
        }
        Ok((task, decoder))
    }
}

impl Reply {
    /// Dropping the future cancels the task.
    async fn read(&mut self, mut task: Task, mut decoder: ReplyDecoder) -> Result<Finish> {
        while decoder.finish_reason().is_none() {
            match poll_fn(|context| task.poll_event(context)).await {
                TaskEvent::Tokens(tokens) => self.show(decoder.push(tokens[0])?)?,
                TaskEvent::CachedTokens(tokens) => {
                    tracing::debug!("the prefix cache had {tokens} tokens of the prompt");
                }
                TaskEvent::Drafts(_) | TaskEvent::Logprobs(_) | TaskEvent::Denoised(_) => {}
                TaskEvent::Ended(outcome) => {
                    self.show(decoder.finish()?)?;
                    return Ok(outcome.map_err(classified)?.finish);
                }
            }
        }
        Ok(Finish::Stop)
    }

    fn show(&mut self, deltas: Vec<ReplyDelta>) -> Result<()> {
        for delta in deltas {
            match delta {
                ReplyDelta::Reasoning(text) => {
                    screen::reasoning(&text);
                    self.reasoning += &text;
                }
                ReplyDelta::Content(text) => {
                    screen::answer(&text)?;
                    self.content += &text;
                }
                // No tool is offered.
                ReplyDelta::ToolCall { .. } | ReplyDelta::Arguments(_) | ReplyDelta::BrokenCall => {
                }
            }
        }
        Ok(())
    }
}

/// Makes a [`Failure`] of an error that every later turn would have too.
fn classified(error: EngineError) -> anyhow::Error {
    match error {
        EngineError::Halted(_)
        | EngineError::Stopped
        | EngineError::MachineLost(_)
        | EngineError::FilesChanged(_) => Failure::from(error).into(),
        _ => error.into(),
    }
}
