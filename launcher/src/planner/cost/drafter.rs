//! The memory that a drafter adds to a rank that samples.

use crynux_protocol::description::Part;
use crynux_protocol::draft::{DrafterKind, DrafterShard, KEPT_HIDDEN_STATES, MAX_DRAFTING_TASKS};
use crynux_protocol::plan::{MemoryParts, Paging, Pool, RankPlan};
use crynux_protocol::step::BATCH_ROWS;

use super::invariant::{DRAFT_GRAPH_ROWS, GRAPH_ROWS, InvariantScratch};
use super::layers::{LayerCosts, LayerSpan};
use super::weights::Weights;
use super::{CacheSize, FLOAT32, RankShard, Workload};

/// A pass's hidden states stay whole for as long as any task keeps some, and tasks take turns.
const KEPT_HIDDEN_ROWS: u64 = 2 * (KEPT_HIDDEN_STATES * BATCH_ROWS) as u64;

pub struct DrafterCosts {
    kind: DrafterKind,
    plan: RankPlan,
    layers: LayerCosts,
    span: LayerSpan,
    weights: Weights,
    scratch: InvariantScratch,
    /// One of the model's hidden states, which only a prediction head takes.
    hidden_bytes: u64,
    /// A round's logits, stacked and then padded to the model's vocabulary.
    drawn_logits: u64,
}

impl DrafterCosts {
    pub fn new(shard: &RankShard) -> Self {
        use Part::*;
        let RankShard { model, rank_plan, .. } = *shard;
        let (kind, hidden) = match model.is_prediction_head {
            true => (DrafterKind::PredictionHead, model.hidden as u64),
            false => (DrafterKind::Model, 0),
        };
        let layers = LayerCosts::new(shard);
        let span = layers.span(rank_plan.layers.clone());
        let inputs = [Embedding, PositionEmbedding, EmbeddingNorm, HiddenNorm, InputProjection];
        Self {
            kind,
            plan: rank_plan.clone(),
            weights: Weights::of_parts(shard, &inputs)
                + span.weights
                + Weights::of_parts(shard, &[FinalNorm, Head]),
            layers,
            span,
            scratch: InvariantScratch::new(shard),
            hidden_bytes: hidden * shard.element_bytes(),
            drawn_logits: 2 * (MAX_DRAFTING_TASKS * model.vocab) as u64 * FLOAT32,
        }
    }

    pub fn is_prediction_head(&self) -> bool {
        self.kind == DrafterKind::PredictionHead
    }

    /// It runs a chunk after the model, and so takes the `model_prefill` bytes first.
    pub fn parts(&self, workload: &Workload, model_prefill: u64) -> MemoryParts {
        let tokens = workload.pass_tokens();
        let prefill = self.scratch.prefill(tokens).saturating_sub(model_prefill);
        // Beside the graphs that only fill the cache, it has short ones that give logits. A head's
        // have one position for each task.
        let with_spans = if self.is_prediction_head() { 0 } else { DRAFT_GRAPH_ROWS };
        let rows = 2 * MAX_DRAFTING_TASKS as u64 - 1 + with_spans;
        let graphs = self.scratch.decode() + rows * self.scratch.per_row;
        // The model's graphs give hidden states, and the head's take and give them.
        let hidden_rows = KEPT_HIDDEN_ROWS + tokens as u64 + 3 * GRAPH_ROWS;
        let state_copies = MAX_DRAFTING_TASKS as u64 * self.span.state;
        MemoryParts {
            weights: self.weights.bytes,
            cache: self.cache(&workload.cache),
            activations: prefill + graphs + hidden_rows * self.hidden_bytes + state_copies,
            vision: 0,
            sampling: rows * self.scratch.logits_per_row + self.drawn_logits,
            reserve: self.weights.allocated - self.weights.bytes,
        }
    }

    pub fn shard(&self, workload: &Workload, model_prefill: u64) -> DrafterShard {
        let memory_parts = self.parts(workload, model_prefill);
        let plan =
            RankPlan { memory_bytes: memory_parts.total(), memory_parts, ..self.plan.clone() };
        DrafterShard { kind: self.kind, plan }
    }

    pub fn cache(&self, cache: &CacheSize) -> u64 {
        let CacheSize::Paged(paging) = cache else { return 0 };
        self.layers.cache(&self.span, &CacheSize::Paged(paging.of_drafter()))
    }

    pub fn block_bytes(&self, paging: &Paging, pool: Pool) -> u64 {
        self.layers.block_bytes(&self.span, &paging.of_drafter(), pool)
    }
}
