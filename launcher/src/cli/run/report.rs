//! What `run --report` writes.

use std::path::Path;

use anyhow::{Context, Result};
use crynux_protocol::description::DType;
use crynux_protocol::job::Token;
use crynux_protocol::plan::{Mode, Numerics};
use serde::Serialize;

use crate::engine::{Completion, DraftCounts};
use crate::util::atomic_file::write_atomically;

const VERSION: u32 = 1;

pub struct FinishedTask {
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
    ranks: Vec<RankReport<'a>>,
    restarts: u32,
    #[serde(flatten)]
    first: TaskStats,
    tasks: Vec<TaskStats>,
    #[serde(flatten)]
    tokens: Option<TokenIds<'a>>,
}

/// The tokens that the kept logits belong to.
#[derive(Serialize)]
struct TokenIds<'a> {
    prompt_ids: &'a [Token],
    completion_ids: &'a [Vec<Token>],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    draft_rounds: Vec<DraftRound<'a>>,
}

#[derive(Serialize)]
struct DraftRound<'a> {
    /// How many tokens had been generated.
    after: usize,
    drafts: &'a [Token],
}

#[derive(Serialize)]
struct RankReport<'a> {
    rank: usize,
    pid: Option<u32>,
    /// Absent for a rank on the first machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    machine: Option<&'a str>,
    device: &'a str,
    weight_bytes: u64,
    peak_rss_bytes: Option<u64>,
}

#[derive(Serialize)]
struct TaskStats {
    /// The replica that finished the task.
    replica: usize,
    prompt_tokens: usize,
    /// How many of the prompt's tokens came from the prefix cache.
    cached_tokens: usize,
    completion_tokens: usize,
    #[serde(flatten)]
    drafts: DraftCounts,
    prefill_ms: f64,
    decode_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits_sha256: Option<String>,
    #[serde(flatten)]
    images: Option<ImageStats>,
}

#[derive(Serialize)]
struct ImageStats {
    images: usize,
    /// The images that the safety checker has turned black.
    flagged: Vec<usize>,
    /// From the task's first step to its last denoising step.
    denoise_ms: f64,
}

impl ImageStats {
    fn new(Completion { images, admitted, token_times, .. }: &Completion) -> Option<Self> {
        let last = token_times.last().filter(|_| !images.is_empty())?;
        Some(Self {
            images: images.len(),
            flagged: images.iter().filter(|it| it.is_flagged()).map(|it| it.index).collect(),
            denoise_ms: (*last - *admitted).as_secs_f64() * 1e3,
        })
    }
}

impl TaskStats {
    fn new(
        &FinishedTask { prompt_tokens, completion_tokens, ref completion, .. }: &FinishedTask,
    ) -> Self {
        let hex = |digest: [u8; 32]| crate::util::digests::hex(&digest);
        let images = ImageStats::new(completion);
        Self {
            replica: completion.status.replica,
            prompt_tokens,
            cached_tokens: completion.cached_tokens,
            completion_tokens,
            drafts: completion.drafts,
            prefill_ms: completion.prefill_ms(),
            decode_tokens_per_s: completion.decode_tokens_per_s().filter(|_| images.is_none()),
            logits_sha256: completion.logits_sha256.map(hex),
            images,
        }
    }
}

pub fn write(path: &Path, tasks: &[FinishedTask]) -> Result<()> {
    let first = tasks.first().context("there is no task to report on")?;
    let status = &first.completion.status;
    let plan = &status.deployment.as_ref().context("the task ended with no model loaded")?.plan;
    let ranks = status.ranks.iter().enumerate().map(|(rank, status)| RankReport {
        rank,
        pid: status.pid,
        machine: status.machine.as_deref(),
        device: status.device.label(),
        weight_bytes: status.weight_bytes,
        peak_rss_bytes: status.peak_rss_bytes,
    });
    let Completion { logits, draft_logits, rows, .. } = &first.completion;
    let rounds = draft_logits.iter().map(|it| DraftRound { after: it.after, drafts: &it.drafts });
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
        first: TaskStats::new(first),
        tasks: tasks.iter().map(TaskStats::new).collect(),
        tokens: (!logits.is_empty() || !draft_logits.is_empty()).then_some(TokenIds {
            prompt_ids: &first.prompt,
            completion_ids: rows,
            draft_rounds: rounds.collect(),
        }),
    };
    let json = serde_json::to_string_pretty(&report)? + "\n";
    write_atomically(path, json.as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}
