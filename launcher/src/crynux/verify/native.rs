//! Our side of a trial.

use std::time::Instant;

use super::cases::{Parsed, Trial};
use super::report::{Answer, Row, Verdict};
use super::{Features, as_verified, images};
use crate::crynux::task::{LlmTask, RunError, StockLlm};
use crate::engine::Engine;
use crate::imagegen::{ImageModel, ImageRequest};
use crate::models::FileSet;

pub(super) enum Subject {
    Llm(Box<StockLlm>),
    ImageModel(Box<ImageModel>),
}

impl Subject {
    pub fn files(&self) -> &FileSet {
        match self {
            Self::Llm(llm) => &llm.base.files,
            Self::ImageModel(painter) => &painter.files,
        }
    }

    /// Of two that were opened by one name, whether they share their conditions.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Llm(a), Self::Llm(b)) => a.base.model.plan().dtype == b.base.model.plan().dtype,
            (Self::ImageModel(a), Self::ImageModel(b)) => a.outline.spec == b.outline.spec,
            _ => false,
        }
    }
}

/// What a task used and how it ended, or else why it was not run.
type Attempt = Result<(Features, Result<Answer, String>), String>;

/// The verdict is final only if there is no answer of ours.
pub(super) fn run_here(subject: &Subject, engine: &Engine, trial: &Trial) -> Row {
    tracing::info!("ours: {}", trial.name);
    let attempt = match (subject, &trial.task) {
        (Subject::Llm(llm), Parsed::Text(task)) => answer(llm, engine, task),
        (Subject::ImageModel(painter), Parsed::Images(task)) => paint(painter, engine, task),
        _ => unreachable!("a subject is opened for its trials"),
    };
    let (verdict, features, ours, detail) = match attempt {
        Ok((features, Ok(ours))) => (Verdict::Failed, features, Some(ours), None),
        Ok((features, Err(why))) => (Verdict::Failed, features, None, Some(why)),
        Err(why) => (Verdict::Skipped, Features::default(), None, Some(why)),
    };
    Row { name: trial.name.clone(), verdict, features, ours, stock: None, detail }
}

fn answer(llm: &StockLlm, engine: &Engine, task: &LlmTask) -> Attempt {
    if let Some(why) = llm.differs_from_stock(task) {
        return Err(why.into());
    }
    let started = Instant::now();
    let (features, result) = match llm.start(engine, task) {
        Ok(running) => (Features::of(task, running.prepared().job()), running.finish()),
        Err(RunError::Task(refusal)) => return Err(refusal.detail),
        Err(error) => (Features::default(), Err(error)),
    };
    let mode = llm.base.model.plan().mode;
    Ok(match result.and_then(|done| as_verified(mode, done.1.status.transport).map(|()| done)) {
        Ok((result, completion)) => (
            features.after(completion.rows.first().map_or(0, Vec::len)),
            Ok(Answer::new(result.to_json().into(), started.elapsed())),
        ),
        Err(error) => (features, Err(error.to_string())),
    })
}

fn paint(painter: &ImageModel, engine: &Engine, request: &ImageRequest) -> Attempt {
    let started = Instant::now();
    let commission = painter.prepare(request).map_err(|error| error.to_string())?;
    let features = Features::of_images(request, &commission);
    let painted = commission.submit(engine).and_then(|painting| painting.finish(drop));
    let answer = painted.map_err(|error| RunError::from(error).to_string()).and_then(|painted| {
        let (files, time) = (painted.pngs(), started.elapsed());
        let hashes = files.into_iter().map(images::hash).collect::<Result<_, _>>()?;
        Ok(Answer::of_images(hashes, time))
    });
    Ok((features, answer))
}
