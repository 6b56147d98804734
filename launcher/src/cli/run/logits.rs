//! `run --logits`, `--draft-logits`, `--digest` and `--latents`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use crynux_protocol::codec::MAX_FRAME_BYTES;
use crynux_protocol::draft::{MAX_DRAFTS, Speculation};
use crynux_protocol::job::Job;

use super::args::Args;
use super::report::FinishedTask;
use crate::engine::Model;
use crate::util::atomic_file::write_atomically;
use crate::util::units::Bytes;

/// The logits stay in memory until the task ends.
const MAX_BYTES: Bytes = Bytes(2 << 30);
/// A step's logits travel in one frame.
const MAX_STEP_BYTES: Bytes = Bytes(MAX_FRAME_BYTES as u64 / 2);

/// Has the job record the digest and the logits that the options ask for.
pub fn enable_recording(args: &Args, job: &mut Job, model: &Model) -> Result<()> {
    let keep_logits = args.logits.is_some();
    let row_bytes = (model.description().vocab * size_of::<f32>()) as u64;
    let step = Bytes(row_bytes.saturating_mul(job.rows as u64));
    let total = Bytes(step.0.saturating_mul(job.max_new_tokens as u64));
    ensure!(
        !keep_logits || step <= MAX_STEP_BYTES,
        "--logits keeps at most {MAX_STEP_BYTES} a step, and {} sequences make {step}; ask for fewer",
        job.rows
    );
    ensure!(
        !keep_logits || total <= MAX_BYTES,
        "--logits keeps at most {MAX_BYTES}, and {} new tokens make {total}; ask for {} or fewer",
        job.max_new_tokens,
        MAX_BYTES.0 / step.0
    );
    (job.digest, job.keep_logits) = (args.digest, keep_logits);
    if args.draft_logits.is_some() {
        check_draft_logits(job, model)?;
        job.keep_draft_logits = true;
    }
    Ok(())
}

/// Every token may be followed by a whole round of drafts.
fn check_draft_logits(job: &Job, model: &Model) -> Result<()> {
    let drafter = model.planned().deployment.drafter.as_ref();
    let drafter = drafter.context("--draft-logits needs a prediction head or --draft")?;
    let drafts = match model.plan().speculation {
        Speculation::Fixed(drafts) => drafts,
        _ => MAX_DRAFTS,
    };
    let round = (drafts * drafter.description.vocab * size_of::<f32>()) as u64;
    let total = Bytes(round.saturating_mul(job.max_new_tokens as u64));
    ensure!(
        total <= MAX_BYTES,
        "--draft-logits keeps at most {MAX_BYTES}, and {} new tokens may make {total}; ask for {} \
         or fewer",
        job.max_new_tokens,
        MAX_BYTES.0 / round
    );
    Ok(())
}

pub fn write(path: &Path, task: &FinishedTask) -> Result<()> {
    write_atomically(path, &task.completion.logits)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_drafts(path: &Path, task: &FinishedTask) -> Result<()> {
    let rounds = Vec::from_iter(task.completion.draft_logits.iter().map(|it| &it.logits[..]));
    write_atomically(path, &rounds.concat())
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_latents(path: &Path, task: &FinishedTask) -> Result<()> {
    let latents: Vec<_> = task.completion.images.iter().map(|image| &image.latents[..]).collect();
    write_atomically(path, &latents.concat())
        .with_context(|| format!("cannot write {}", path.display()))
}
