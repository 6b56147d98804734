//! What `run --report` writes.

use std::path::Path;

use anyhow::{Context, Result};
use crynux_protocol::description::DType;
use crynux_protocol::job::Token;
use crynux_protocol::plan::{Mode, Numerics};
use serde::Serialize;

use crate::engine::Completion;
use crate::util::atomic_file::write_atomically;

const VERSION: u32 = 1;

pub struct Finished {
    pub prompt: Vec<Token>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub completion: Completion,
}

/// The keys beside `tasks` describe the first task.
#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    mode: Mode,
    world_size: usize,
    numerics: Numerics,
    dtype: DType,
    reason: &'a str,
    fingerprint: &'a str,
    ranks: Vec<Rank<'a>>,
    restarts: u32,
    #[serde(flatten)]
    first: Figures,
    tasks: Vec<Figures>,
    #[serde(flatten)]
    tokens: Option<Tokens<'a>>,
}

/// What kept logits follow from.
#[derive(Serialize)]
struct Tokens<'a> {
    prompt_ids: &'a [Token],
    completion_ids: &'a [Vec<Token>],
}

#[derive(Serialize)]
struct Rank<'a> {
    rank: usize,
    pid: Option<u32>,
    /// Absent for the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    machine: Option<&'a str>,
    device: &'a str,
    weight_bytes: u64,
    peak_rss_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Figures {
    /// The group that finished it.
    replica: usize,
    prompt_tokens: usize,
    completion_tokens: usize,
    prefill_ms: f64,
    decode_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits_sha256: Option<String>,
    #[serde(flatten)]
    images: Option<Images>,
}

#[derive(Serialize)]
struct Images {
    images: usize,
    /// Those that the safety checker has turned black.
    flagged: Vec<usize>,
    /// From the task's first step to its last stride.
    denoise_ms: f64,
}

impl Images {
    fn new(Completion { images, admitted, token_times, .. }: &Completion) -> Option<Self> {
        let last = token_times.last().filter(|_| !images.is_empty())?;
        Some(Self {
            images: images.len(),
            flagged: images.iter().filter(|it| it.is_flagged()).map(|it| it.index).collect(),
            denoise_ms: (*last - *admitted).as_secs_f64() * 1e3,
        })
    }
}

impl Figures {
    fn new(&Finished { prompt_tokens, completion_tokens, ref completion, .. }: &Finished) -> Self {
        let hex = |digest: [u8; 32]| digest.map(|byte| format!("{byte:02x}")).concat();
        let images = Images::new(completion);
        Self {
            replica: completion.status.replica,
            prompt_tokens,
            completion_tokens,
            prefill_ms: completion.prefill_ms(),
            decode_tokens_per_s: completion.decode_tokens_per_s().filter(|_| images.is_none()),
            logits_sha256: completion.logits_sha256.map(hex),
            images,
        }
    }
}

pub fn write(path: &Path, tasks: &[Finished]) -> Result<()> {
    let first = tasks.first().context("there is no task to report on")?;
    let status = &first.completion.status;
    let plan = &status.deployment.as_ref().context("the task ended with no model loaded")?.plan;
    let ranks = status.ranks.iter().enumerate().map(|(rank, status)| Rank {
        rank,
        pid: status.pid,
        machine: status.machine.as_deref(),
        device: status.device.label(),
        weight_bytes: status.weight_bytes,
        peak_rss_bytes: status.peak_rss_bytes,
    });
    let report = Report {
        version: VERSION,
        mode: plan.mode,
        world_size: plan.world_size(),
        numerics: plan.numerics,
        dtype: plan.dtype,
        reason: &plan.reason,
        fingerprint: &plan.fingerprint,
        ranks: ranks.collect(),
        restarts: tasks.iter().map(|task| task.completion.status.restarts).max().unwrap_or(0),
        first: Figures::new(first),
        tasks: tasks.iter().map(Figures::new).collect(),
        tokens: (!first.completion.logits.is_empty()).then_some(Tokens {
            prompt_ids: &first.prompt,
            completion_ids: &first.completion.rows,
        }),
    };
    let json = serde_json::to_string_pretty(&report)? + "\n";
    write_atomically(path, json.as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}
