//! `run --prompt`: streams one answer to stdout.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::args::{Args, log_plan};
use super::logits::enable_recording;
use super::report::FinishedTask;
use super::trace::Trace;
use crate::cli::coordinator::Coordinator;
use crate::cli::exit::Failure;
use crate::cli::printable::print_answer;
use crate::cli::stdin::is_stdin;
use crate::engine::{Finish, TaskEvent};
use crate::models::hub::FetchScope;
use crate::text::generation::SamplingParams;
use crate::text::llm::{Llm, Outline};
use crate::text::reply::IncrementalDetokenizer;
use crate::text::vision_input::{DecodeMode, ImageFile, MAX_FILE_BYTES, MAX_IMAGES, PromptError};

const SMALL_VISION_MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

pub fn run(args: &Args, coordinator: &Coordinator, text: &str) -> Result<FinishedTask> {
    let (name, dtype, shared) = (&args.model.model, args.model.dtype.0, &args.shared);
    let devices = coordinator.discover_devices(args.replicas)?;
    ensure!(args.image.len() <= MAX_IMAGES, PromptError::TooManyImages(args.image.len()));
    let images = args.image.iter().map(|path| read_image(path)).collect::<Result<Vec<_>>>()?;
    ensure!(
        images.is_empty()
            || Outline::read(name, FetchScope::Config, &shared.hub)?
                .config
                .description
                .vision
                .is_some(),
        "{name} reads only text; --image needs a vision model, such as {SMALL_VISION_MODEL}"
    );
    let plan = shared.plan.preferring_invariant(&devices.machine);
    let devices = devices.with_measured_links(&plan, &shared.engine);
    let llm = Llm::open(name, dtype, &devices.machine, &plan, &shared.hub)?;
    let (engine, trace) = Trace::start_engine(args, &devices)?;
    engine.preload(&llm.model);

    let params = SamplingParams {
        num_beams: num_beams(&llm)?,
        ..args.answer.sampling(llm.generation_defaults()?)?
    };
    let mut prepared = llm.prepare_message(args.answer.conversation(), text, images, &params)?;
    let tokenizer = llm.tokenizer()?;
    enable_recording(args, &mut prepared.job, &llm.model)?;
    let mut task = engine.submit(&llm.model, prepared.take_request())?;
    trace.keep()?;
    log_plan(&llm.model, &devices.machine);

    let mut stream = IncrementalDetokenizer::new(tokenizer).keeping(llm.reasoning_markers());
    let mut line_is_open = false;
    let outcome = loop {
        match task.next_event() {
            TaskEvent::Tokens(tokens) => {
                let piece = stream.push(tokens[0])?;
                line_is_open |= !piece.is_empty();
                print_answer(&piece)?;
            }
            TaskEvent::CachedTokens(_)
            | TaskEvent::Drafts(_)
            | TaskEvent::Logprobs(_)
            | TaskEvent::Denoised(_) => {}
            TaskEvent::Ended(outcome) => break outcome,
        }
    };
    if let (Ok(completion), Some(_)) = (&outcome, prepared.job.sampling.beams) {
        for &token in &completion.rows[0] {
            print_answer(&stream.push(token)?)?;
        }
    }
    if outcome.is_ok() || line_is_open {
        print_answer(&(stream.finish()? + "\n"))?;
    }
    let completion = outcome.map_err(Failure::from)?;
    match completion.finish {
        Finish::Context => tracing::warn!("the answer was cut off, since the context is full"),
        Finish::MaxNewTokens if args.answer.max_new_tokens.is_none() => {
            tracing::info!("the answer was cut off; --max-new-tokens allows a longer one");
        }
        _ => {}
    }
    if completion.drafts.drafted_tokens > 0 {
        tracing::info!("speculation: {}", completion.drafts);
    }
    let (prompt, completion_tokens) =
        (prepared.job.prompt, completion.rows.iter().map(Vec::len).sum());
    Ok(FinishedTask { prompt_tokens: prompt.len(), completion_tokens, prompt, completion })
}

/// Overrides a model's default of beam search where the numerics have none, as `serve` does.
fn num_beams(llm: &Llm) -> Result<Option<i128>> {
    if llm.model.plan().numerics.matches_transformers() {
        return Ok(None);
    }
    let asked: Option<i128> = llm.generation_defaults()?.resolve(None, "num_beams")?;
    if let Some(beams @ 2..) = asked {
        tracing::warn!(
            "the model asks for {beams} beams, which only --numerics reference searches"
        );
    }
    Ok(Some(1))
}

pub fn read_image(path: &Path) -> Result<ImageFile> {
    let mut bytes = Vec::new();
    let mut read =
        |source: &mut dyn Read| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
    let (name, outcome) = match is_stdin(path) {
        true => ("stdin".into(), read(&mut io::stdin())),
        false => (path.to_string_lossy(), File::open(path).and_then(|mut file| read(&mut file))),
    };
    outcome.with_context(|| format!("cannot read {name}"))?;
    ImageFile::open(bytes, DecodeMode::Displayed).map_err(|error| anyhow!("{name} {error}"))
}
