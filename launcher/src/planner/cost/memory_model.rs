//! Adds up the parts of a rank's budget.

use crynux_protocol::description::{DType, Description, Layer, Part, Vision};
use crynux_protocol::draft::DrafterShard;
use crynux_protocol::plan::{
    CacheDType, LayerShard, MemoryParts, Numerics, Paging, Pool, RankPlan,
};

use super::allocator::{MIB, with_fragmentation};
use super::drafter::DrafterCosts;
use super::invariant::InvariantScratch;
use super::layers::{LayerCosts, LayerSpan};
use super::reference::ReferenceScratch;
use super::weights::Weights;

/// The CUDA context, loaded kernels, cuBLAS workspaces, the loader's block and small tensors.
const CUDA_RESERVE: u64 = 1024 * MIB;
const NCCL_RESERVE: u64 = 512 * MIB;
/// libtorch's own pages, and the buffers that CPU ranks share.
const CPU_RESERVE: u64 = 256 * MIB;
/// How many rows in flight get memory for sampling and for linear attention, under `reference`.
pub const REFERENCE_ROWS: usize = 16;
/// The most rows in flight under `invariant`.
pub const INVARIANT_ROWS: usize = 256;
/// A chunk may begin in one picture and end in another, and the features of both are kept whole.
const KEPT_PICTURES: usize = 2;

/// A rank's shard of every layer. Only the heads and rows of the plans are read.
#[derive(Clone, Copy)]
pub struct RankShard<'a> {
    pub model: &'a Description,
    pub dtype: DType,
    pub cache_dtype: CacheDType,
    pub numerics: Numerics,
    pub is_cuda: bool,
    pub is_before_ampere: bool,
    pub speculates: bool,
    /// The ranks that split a layer, this one included.
    pub group: &'a [RankPlan],
    pub rank_plan: &'a RankPlan,
}

impl RankShard<'_> {
    pub(super) fn element_bytes(&self) -> u64 {
        self.dtype.bytes() as u64
    }

    /// Each of the model's layers, with the rank's shard of it.
    pub(super) fn layers(&self) -> impl Iterator<Item = (&Layer, &LayerShard)> {
        self.model.layers.iter().zip(&self.rank_plan.layer_shards)
    }
}

/// What a rank does besides running its layers.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub embeds: bool,
    pub samples: bool,
    pub has_peers: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum CacheSize {
    Contiguous { tokens: usize },
    Paged(Paging),
}

/// What the ranks must have room for.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub context: usize,
    pub cache: CacheSize,
}

impl Workload {
    /// The most tokens in one pass.
    pub(super) fn pass_tokens(&self) -> usize {
        match self.cache {
            CacheSize::Contiguous { .. } => self.context,
            CacheSize::Paged(paging) => paging.chunk_tokens,
        }
    }
}

enum Scratch {
    Reference(ReferenceScratch),
    Invariant(InvariantScratch),
}

/// The memory that a rank with a given shard of each layer takes. All sizes are in bytes.
pub struct MemoryModel {
    pub layers: LayerCosts,
    scratch: Scratch,
    is_cuda: bool,
    tied_head: bool,
    vision: Option<Vision>,
    element_bytes: u64,
    embedding: Weights,
    /// The table of learned positions, and the vision tower.
    input_weights: Weights,
    /// The final norm, and the head unless it is tied.
    output_weights: Weights,
    /// What the rank holds of the drafter if it samples.
    drafter: Option<DrafterCosts>,
}

impl MemoryModel {
    pub fn new(shard: &RankShard, drafter: Option<&RankShard>) -> Self {
        Self {
            layers: LayerCosts::new(shard),
            scratch: match shard.numerics {
                Numerics::Reference => Scratch::Reference(ReferenceScratch::new(shard)),
                Numerics::Invariant => Scratch::Invariant(InvariantScratch::new(shard)),
            },
            is_cuda: shard.is_cuda,
            tied_head: shard.model.tied_head,
            vision: shard.model.vision.clone(),
            element_bytes: shard.element_bytes(),
            embedding: Weights::of_parts(shard, &[Part::Embedding]),
            input_weights: Weights::of_parts(shard, &[Part::PositionEmbedding, Part::Vision]),
            output_weights: Weights::of_parts(shard, &[Part::FinalNorm, Part::Head]),
            drafter: drafter.map(DrafterCosts::new),
        }
    }

    pub fn parts(&self, role: Role, span: &LayerSpan, workload: &Workload) -> MemoryParts {
        let when = |is_held: bool, weights| if is_held { weights } else { Weights::default() };
        let drafter = self.drafter(role);
        let has_prediction_head = drafter.is_some_and(DrafterCosts::is_prediction_head);
        let embeds = role.embeds || (role.samples && self.tied_head) || has_prediction_head;
        let weights = span.weights
            + when(embeds, self.embedding)
            + when(role.embeds, self.input_weights)
            + when(role.samples, self.output_weights);
        let (prefill, decode, sampling) = self.scratch(workload);
        let own = MemoryParts {
            weights: weights.bytes,
            cache: self.layers.cache(span, &workload.cache),
            activations: prefill + decode + span.scratch(),
            vision: if role.embeds { self.vision(workload, prefill) } else { 0 },
            sampling: if role.samples { sampling } else { 0 },
            reserve: reserve(self.is_cuda, role.has_peers) + weights.allocated - weights.bytes,
        };
        drafter.map_or(own, |drafter| own + drafter.parts(workload, prefill))
    }

    /// Its memory is its share of [`Self::parts`].
    pub fn drafter_shard(&self, role: Role, workload: &Workload) -> Option<DrafterShard> {
        Some(self.drafter(role)?.shard(workload, self.scratch(workload).0))
    }

    /// With the drafter's, as in [`Self::parts`].
    pub fn cache(&self, role: Role, span: &LayerSpan, cache: &CacheSize) -> u64 {
        self.layers.cache(span, cache) + self.drafter(role).map_or(0, |it| it.cache(cache))
    }

    pub fn block_bytes(&self, role: Role, span: &LayerSpan, paging: &Paging, pool: Pool) -> u64 {
        let of_drafter = self.drafter(role).map_or(0, |it| it.block_bytes(paging, pool));
        self.layers.block_bytes(span, paging, pool) + of_drafter
    }

    fn drafter(&self, role: Role) -> Option<&DrafterCosts> {
        self.drafter.as_ref().filter(|_| role.samples)
    }

    /// For a prefill, for decoding and for sampling.
    fn scratch(&self, workload: &Workload) -> (u64, u64, u64) {
        let tokens = workload.pass_tokens();
        match &self.scratch {
            Scratch::Reference(it) => (it.prefill(tokens), it.decode(), it.sampling),
            Scratch::Invariant(it) => (it.prefill(tokens), it.decode(), it.sampling),
        }
    }

    /// What a rank takes however few layers it holds.
    pub fn fixed(&self, role: Role, workload: &Workload) -> u64 {
        self.parts(role, &LayerSpan::default(), workload).total()
    }

    /// The tower never runs during a pass, so it takes the `prefill` bytes first.
    fn vision(&self, workload: &Workload, prefill: u64) -> u64 {
        let Some(vision) = &self.vision else { return 0 };
        let beyond_prefill = |tower: u64| with_fragmentation(tower).saturating_sub(prefill);
        let features = |tokens| vision.feature_bytes(tokens, self.element_bytes);
        let context = workload.context;
        match workload.cache {
            // It encodes a whole prompt's pictures at once, and their features are its result.
            CacheSize::Contiguous { .. } => {
                let tower = vision.batch_scratch_bytes(context, self.element_bytes);
                beyond_prefill(tower).max(features(context))
            }
            CacheSize::Paged(Paging { chunk_tokens, .. }) => {
                let picture = vision.picture_tokens().min(context);
                // Smaller pictures may fill the chunk between those two.
                let kept = features(KEPT_PICTURES * picture + chunk_tokens);
                beyond_prefill(vision.scratch_bytes(picture, self.element_bytes)) + kept
            }
        }
    }
}

/// What a rank takes before it holds anything.
pub fn reserve(is_cuda: bool, has_peers: bool) -> u64 {
    match (is_cuda, has_peers) {
        (true, true) => CUDA_RESERVE + NCCL_RESERVE,
        (true, false) => CUDA_RESERVE,
        (false, _) => CPU_RESERVE,
    }
}
