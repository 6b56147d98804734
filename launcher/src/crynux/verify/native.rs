//! Runs a test case on our engine.

use std::time::Instant;

use crynux_protocol::description::DType;

use super::cases::{ParsedTask, TestCase};
use super::report::{CaseReport, Output, Verdict};
use super::{Features, Score, check_transport};
use crate::crynux::task::{LlmTask, ModelKey, RunError, StockLlm};
use crate::engine::Engine;
use crate::imagegen::{ImageModel, ImageRequest};
use crate::models::FileSet;

pub(super) enum ModelUnderTest {
    Llm(ModelKey, Box<StockLlm>),
    ImageModel(Box<ImageModel>),
}

impl ModelUnderTest {
    pub fn files(&self) -> &FileSet {
        match self {
            Self::Llm(_, llm) => &llm.base.files,
            Self::ImageModel(image_model) => &image_model.files,
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Llm(_, llm) => llm.base.model.plan().dtype,
            Self::ImageModel(image_model) => image_model.model.plan().dtype,
        }
    }

    /// Whether two models that were opened by one name share their conditions.
    pub fn shares_conditions(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Llm(a, one), Self::Llm(b, another)) => {
                let quantized = |llm: &StockLlm| llm.base.model.description().bitsandbytes;
                (&a.revision, self.dtype(), quantized(one))
                    == (&b.revision, other.dtype(), quantized(another))
            }
            (Self::ImageModel(a), Self::ImageModel(b)) => a.config.spec == b.config.spec,
            _ => false,
        }
    }
}

/// What a task used and how it ended, or else why it was not run.
type Attempt = Result<(Features, Result<Output, String>), String>;

/// The verdict is final only if we have no output.
pub(super) fn run_natively(model: &ModelUnderTest, engine: &Engine, case: &TestCase) -> CaseReport {
    tracing::info!("ours: {}", case.name);
    let attempt = match (model, &case.task) {
        (ModelUnderTest::Llm(_, llm), ParsedTask::Text(task)) => generate_text(llm, engine, task),
        (ModelUnderTest::ImageModel(image_model), ParsedTask::Images(task)) => {
            generate_images(image_model, engine, task)
        }
        _ => unreachable!("a model is opened for its test cases"),
    };
    let (verdict, features, ours, detail) = match attempt {
        Ok((features, Ok(ours))) => (Verdict::Failed, features, Some(ours), None),
        Ok((features, Err(why))) => (Verdict::Failed, features, None, Some(why)),
        Err(why) => (Verdict::Skipped, Features::default(), None, Some(why)),
    };
    CaseReport { name: case.name.clone(), verdict, features, ours, stock: None, detail }
}

fn generate_text(llm: &StockLlm, engine: &Engine, task: &LlmTask) -> Attempt {
    if let Some(why) = llm.differs_from_stock(task) {
        return Err(why.into());
    }
    let started = Instant::now();
    let (features, result) = match llm.start(engine, task) {
        Ok(running) => (Features::of(task, running.prepared().job()), running.finish()),
        Err(RunError::Task(refusal)) => return Err(refusal.detail),
        Err(error) => (Features::default(), Err(error)),
    };
    let plan = llm.base.model.plan();
    let result =
        result.and_then(|done| Ok(check_transport(plan, done.1.status.nccl).map(|()| done)?));
    Ok(match result {
        Ok((result, completion)) => (
            features.after(completion.rows.first().map_or(0, Vec::len)).ending_in(&result),
            Ok(Output::new(result.to_json().into(), started.elapsed())),
        ),
        Err(error) => (features, Err(error.to_string())),
    })
}

fn generate_images(image_model: &ImageModel, engine: &Engine, request: &ImageRequest) -> Attempt {
    let started = Instant::now();
    let prepared = image_model.prepare(request).map_err(|error| error.to_string())?;
    let features = Features::of_images(request, &prepared);
    let generated = prepared.submit(engine).and_then(|running| running.finish(drop));
    let output =
        generated.map_err(|error| RunError::from(error).to_string()).and_then(|generated| {
            let (files, time) = (generated.pngs(), started.elapsed());
            Ok(Output::of_images(Score::of_pngs(files)?, time))
        });
    Ok((features, output))
}
