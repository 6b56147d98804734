//! `/v1/images/generations`.

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::frontends::serve::admission::{Permit, admit};
use crate::frontends::serve::catalog::{Catalog, ServedPipeline};
use crate::frontends::serve::params::Params;
use crate::frontends::serve::state::{AppState, ServerState};
use crate::imagegen::{
    GeneratedImages, ImageRequest, ImageSize, MAX_GUIDANCE, MAX_IMAGES, MAX_SEED, MAX_STEPS,
    RunningImageTask, SchedulerSpec,
};
use crate::util::random_u64;
use crate::web::http::{self, ApiError, RequestLog};
use crate::web::status::TaskRecorder;

struct Submitted {
    running: RunningImageTask,
    entry: TaskRecorder,
    /// The response, without its images.
    metadata: Value,
}

pub async fn generate(
    State(state): AppState,
    Extension(log): Extension<RequestLog>,
    request: Request,
) -> Result<Response, ApiError> {
    let submit = move |body: &str, catalog: &Catalog, state: &ServerState| {
        submit(body, catalog, state, &log)
    };
    let (permit, submitted) = admit(&state, request, submit).await?;
    submitted.respond(permit).await
}

fn submit(
    body: &str,
    catalog: &Catalog,
    state: &ServerState,
    log: &RequestLog,
) -> Result<Submitted, ApiError> {
    let mut params = Params::of_body(body)?;
    let pipeline = catalog.find_pipeline(&mut params, log)?;
    let request = read(params, &pipeline)?;
    let prepared = pipeline
        .image_model
        .prepare(&request)
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", error))?;
    if !request.negative_prompt.is_empty() && prepared.job.negative.is_none() {
        let why = "has no effect with this model and guidance_scale";
        return Err(ApiError::unsupported("negative_prompt", why));
    }
    let metadata = json!({
        "created": chrono::Utc::now().timestamp(),
        "model": pipeline.name,
        "size": request.size.to_string(),
        "output_format": "png",
        "seed": request.seed,
    });
    let running = prepared.submit(&state.engine)?;
    Ok(Submitted { running, entry: state.tracker.begin(&pipeline.name, "image"), metadata })
}

fn read(mut params: Params, pipeline: &ServedPipeline) -> Result<ImageRequest, ApiError> {
    let prompt: String = params.required("prompt", "a string")?;
    if prompt.is_empty() {
        return Err(params.invalid("prompt", "must not be empty"));
    }
    let seed = params.count("seed", 0..=MAX_SEED)?;
    let seed = seed.map_or_else(|| random_u64() & MAX_SEED as u64, |seed| seed as u64);
    let mut request =
        pipeline.defaults.clone().request(pipeline.image_model.config.spec.clone(), prompt, seed);
    request.images = params.count("n", 1..=MAX_IMAGES)?.unwrap_or(1);
    request.negative_prompt = params.optional("negative_prompt", "a string")?.unwrap_or_default();
    request.steps = params.count("steps", 1..=MAX_STEPS)?.unwrap_or(request.steps);
    request.guidance =
        params.number("guidance_scale", 0.0..=MAX_GUIDANCE)?.unwrap_or(request.guidance);
    if let Some(size) = params.optional::<String>("size", "a string")?.filter(|it| it != "auto") {
        request.size = size.parse::<ImageSize>().map_err(|rule| params.invalid("size", rule))?;
    }
    if let Some(name) = params.optional::<String>("scheduler", "a string")? {
        let rule = format!("must be one of {}", SchedulerSpec::short_names().join(", "));
        request.scheduler =
            SchedulerSpec::named(&name).ok_or_else(|| params.invalid("scheduler", rule))?;
    }
    // Each of these asks for nothing more than what we do anyway.
    for (name, accepted) in [
        ("response_format", &["b64_json"][..]),
        ("output_format", &["png"]),
        ("quality", &["auto", "standard"]),
        ("background", &["auto", "opaque"]),
        ("moderation", &["auto"]),
    ] {
        if params.value(name).is_some_and(|value| !accepted.iter().any(|it| value == *it)) {
            let rule = format!("is supported only as {}", accepted.join(" or "));
            return Err(ApiError::unsupported(name, rule));
        }
    }
    params.only("stream", json!(false))?;
    params.only("partial_images", json!(0))?;
    params.only("output_compression", json!(100))?;
    params.skip(&["user"]);
    params.finish().map(|()| request)
}

impl Submitted {
    /// A client that disconnects drops this future, and with it the task.
    async fn respond(self, permit: Permit) -> Result<Response, ApiError> {
        let Self { running, entry, metadata } = self;
        let outcome = async {
            let generated = permit.unless_aborted(running.finish_async()).await??;
            // This is megabytes of PNG and JSON, which streams must not wait for.
            let write = move || http::json(&with_images(metadata, &generated));
            tokio::task::spawn_blocking(write).await.map_err(ApiError::internal)
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(_) => entry.succeed(),
            Err(error) => entry.fail(&error.message),
        }
        outcome
    }
}

fn with_images(mut body: Value, generated: &GeneratedImages) -> Value {
    let images = generated.pngs().into_iter().zip(&generated.completion.images);
    let data = images.map(|(png, image)| {
        json!({"b64_json": BASE64_STANDARD.encode(png), "flagged": image.is_flagged()})
    });
    body["data"] = data.collect();
    body
}
