//! `/v1/tasks`: a Crynux task in, and the bytes of its `0.json` out.

use std::future::poll_fn;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use crate::crynux::task::image_task::ImageTask;
use crate::crynux::task::{LlmTask, RunError, RunningLlmTask, TaskError, TaskErrorKind};
use crate::engine::TaskEvent;
use crate::frontends::serve::admission::{Permit, admit};
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::options::MAX_CHOICES;
use crate::frontends::serve::prompt_limits;
use crate::frontends::serve::state::{AppState, ServerState};
use crate::web::http::ApiError;
use crate::web::status::TaskRecorder;

struct Submitted {
    running: RunningLlmTask,
    entry: TaskRecorder,
    headers: [(&'static str, String); 2],
}

pub async fn run(State(state): AppState, request: Request) -> Result<Response, ApiError> {
    let (permit, submitted) = admit(&state, request, submit).await?;
    Ok(submitted.respond(permit).await)
}

fn submit(body: &str, catalog: &Catalog, state: &ServerState) -> Result<Submitted, ApiError> {
    let ServerState { limits, engine, tracker, .. } = state;
    let task = LlmTask::parse(body).map_err(|error| match ImageTask::detect(body) {
        true => ApiError::unsupported(
            "base_model",
            "makes it an image task; use /v1/images/generations",
        ),
        false => error.into(),
    })?;
    if task.has_custom_template() {
        return Err(ApiError::unsupported("template_args.chat_template", "is not supported"));
    }
    let served = catalog.find_for_task(&task.model_key())?;
    served.check_revision(task.revision.as_deref())?;
    prompt_limits::check_text(task.text_bytes(), &served, limits)?;
    let prepared = served.stock.prepare_for_queue(&task)?;
    if let Some(why) = served.stock.differs_from_stock(&task)
        && served.stock.beyond_stock(&task).is_none()
    {
        return Err(TaskError::execution(why).into());
    }
    let job = prepared.job();
    prompt_limits::check_length(job.prompt.len(), &served, limits)?;
    if job.max_new_tokens > limits.max_output_tokens {
        let rule = format!("must be at most {}", limits.max_output_tokens);
        return Err(ApiError::invalid("generation_config.max_new_tokens", rule));
    }
    if job.rows > MAX_CHOICES {
        let rule = format!("may ask for {MAX_CHOICES} sequences or beams at most");
        return Err(ApiError::invalid("generation_config", rule));
    }
    let prompt_tokens = job.prompt.len();
    let headers = [
        ("x-system-fingerprint", served.fingerprint(engine)),
        ("x-numerics", served.llm.model.plan().numerics.to_string()),
    ];
    let running = served.stock.submit(engine, prepared)?;
    let entry = tracker.begin(&served.name, "task");
    entry.prompt_tokens(prompt_tokens);
    Ok(Submitted { running, entry, headers })
}

impl Submitted {
    async fn respond(self, permit: Permit) -> Response {
        let Self { mut running, entry, headers } = self;
        let result = async {
            loop {
                match poll_fn(|context| running.poll_event(context)).await {
                    TaskEvent::Drafts(_) | TaskEvent::Logprobs(_) | TaskEvent::Denoised(_) => {}
                    TaskEvent::CachedTokens(tokens) => entry.cached_tokens(tokens),
                    TaskEvent::Tokens(tokens) => entry.tokens(tokens.len()),
                    TaskEvent::Ended(outcome) => {
                        let completion = outcome.map_err(|error| {
                            let message = TaskError::execution(&error).to_string();
                            ApiError { message, ..error.into() }
                        })?;
                        return Ok(running.result(&completion)?);
                    }
                }
            }
        };
        match permit.unless_aborted(result).await.flatten() {
            Ok(result) => {
                entry.succeed();
                ([(CONTENT_TYPE, "application/json")], headers, result.to_json()).into_response()
            }
            Err(error) => {
                entry.fail(&error.message);
                error.into_response()
            }
        }
    }
}

/// The message begins with the words that a node looks for.
impl From<TaskError> for ApiError {
    fn from(error: TaskError) -> Self {
        let code = match error.kind {
            TaskErrorKind::ArgsInvalid => "task_args_invalid",
            TaskErrorKind::ModelNotDownloaded => "task_model_not_downloaded",
            TaskErrorKind::Execution => "task_execution_error",
        };
        Self::new(StatusCode::BAD_REQUEST, code, error)
    }
}

impl From<RunError> for ApiError {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Task(error) => error.into(),
            RunError::Halted(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_halted", error)
            }
        }
    }
}
