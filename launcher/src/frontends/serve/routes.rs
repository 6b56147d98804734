//! The API's routes, and the steps that every request for work takes.

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::Limits;
use super::admission::body::Upload;
use super::admission::json_size;
use super::admission::queue::{Gate, Ticket};
use super::catalog::{self, Catalog};
use super::crynux::tasks;
use super::offload::offload;
use super::openai::chat::Chat;
use super::openai::completions::Completions;
use super::openai::generation::Generation;
use super::openai::images;
use super::openai::request::Delivery;
use super::openai::response::{self, Dialect, Heading};
use super::params::Params;
use crate::engine::Engine;
use crate::web::http::{self, ApiError};
use crate::web::status::Board;

pub struct Service {
    pub gate: Gate,
    /// Set once the models are fetched and planned. Requests wait for that.
    pub catalog: SetOnce<Catalog>,
    pub models: Vec<String>,
    pub limits: Limits,
    pub engine: Engine,
    pub board: Board,
    pub started: i64,
}

type Shared = State<Arc<Service>>;

pub fn api(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(generate::<Chat>))
        .route("/v1/completions", post(generate::<Completions>))
        .route("/v1/images/generations", post(paint))
        .route("/v1/tasks", post(task))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .with_state(service)
}

async fn generate<D: Dialect>(
    State(service): Shared,
    request: Request,
) -> Result<Response, ApiError> {
    let submit = |body: &str, catalog: &Catalog, service: &Service| {
        let order = D::read(Params::of_body(body)?, catalog, &service.limits)?;
        let (served, delivery) = (&order.served, order.delivery);
        let heading = Heading::new(served.name.clone(), served.fingerprint(&service.engine));
        Ok((heading, delivery, Generation::submit(order, &service.engine)?))
    };
    let (ticket, (heading, delivery, generation)) = admit(&service, request, submit).await?;
    let events = generation.follow(ticket, service.board.begin(&heading.model, D::KIND));
    match delivery {
        Delivery::Whole => response::whole::<D>(heading, events).await,
        Delivery::Stream { with_usage } => Ok(response::stream::<D>(heading, events, with_usage)),
    }
}

async fn paint(State(service): Shared, request: Request) -> Result<Response, ApiError> {
    let (ticket, submitted) = admit(&service, request, images::submit).await?;
    submitted.answer(ticket).await
}

async fn task(State(service): Shared, request: Request) -> Result<Response, ApiError> {
    let (ticket, submitted) = admit(&service, request, tasks::submit).await?;
    Ok(submitted.answer(ticket).await)
}

/// Takes a place in the queue, reads the body, and runs `submit` where it may block.
async fn admit<T: Send + 'static>(
    service: &Arc<Service>,
    request: Request,
    submit: fn(&str, &Catalog, &Service) -> Result<T, ApiError>,
) -> Result<(Ticket, T), ApiError> {
    let mut upload = Upload::of(request);
    let admitted = async {
        let ticket = service.gate.enter()?;
        let text = ticket.unless_abandoned(upload.read(&service.limits)).await??;
        ticket.unless_abandoned(service.catalog.wait()).await?;
        let (service, bytes) = (service.clone(), text.len());
        // The ticket goes along, so that a client cannot pile up work by leaving.
        let work = move || {
            json_size::check(&text)?;
            let catalog = service.catalog.get().expect("it was waited for");
            submit(&text, catalog, &service).map(|submitted| (ticket, submitted))
        };
        offload(bytes, work).await?
    };
    let outcome = admitted.await;
    if let Err(refusal) = &outcome {
        service.board.refused(refusal.status.as_u16());
        upload.discard().await;
    }
    outcome
}

async fn models(State(service): Shared) -> Response {
    let all = (0..service.models.len()).map(|index| describe(&service, index));
    http::json(&json!({"object": "list", "data": all.collect::<Value>()}))
}

async fn model(State(service): Shared, name: Result<Path<String>, PathRejection>) -> Response {
    let name = name.map(|Path(name)| name).unwrap_or_default();
    let index = catalog::position(&service.models, &name);
    index.map(|index| http::json(&describe(&service, index))).into_response()
}

fn describe(service: &Service, index: usize) -> Value {
    json!({
        "id": service.models[index],
        "object": "model",
        "created": service.started,
        "owned_by": "crynux-launch",
        "max_model_len": service.catalog.get().and_then(|catalog| catalog.context(index)),
    })
}
