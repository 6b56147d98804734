//! A rank's shard of one layer's attention, and where its keys and values lie in a page.

use std::ops::Range;

use crynux_protocol::description::{Attention, Description};
use crynux_protocol::job::Job;
use crynux_protocol::plan::{CacheDType, LayerShard};
use crynux_protocol::step::PAGE_TOKENS;

#[derive(Clone)]
pub struct AttentionShard {
    pub model: Attention,
    /// The rank's ranges of the layer's heads.
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
}

impl AttentionShard {
    pub fn new(model: Attention, shard: &LayerShard) -> Self {
        Self { model, heads: shard.heads.clone(), kv_heads: shard.kv_heads.clone() }
    }

    /// The columns of the queries, and of the result.
    pub fn queries(&self) -> usize {
        self.heads.len() * self.model.head_dim
    }

    pub fn keys(&self) -> usize {
        self.kv_heads.len() * self.model.head_dim
    }

    /// What the layer takes of a page. In FP8 that is in bytes, and a head has one for its scale.
    pub fn page_elements(&self, dtype: CacheDType) -> usize {
        let head_size = self.model.head_dim + usize::from(dtype == CacheDType::Fp8);
        2 * self.kv_heads.len() * PAGE_TOKENS * head_size
    }
}

/// The last position that each token of a prompt's chunk attends to, in the layers that see whole
/// pictures. `None` where those are causal too. The launcher ends no chunk within such a picture.
pub fn last_visible(model: &Description, job: &Job, chunk: &Range<usize>) -> Option<Vec<usize>> {
    let vision = model.vision.as_ref()?;
    if job.images.is_none() || !model.attentions().any(|it| it.sees_whole_pictures) {
        return None;
    }
    let mut last = Vec::from_iter(chunk.clone());
    for run in vision.image_token_runs(&job.prompt[chunk.clone()]) {
        let end = chunk.start + run.end;
        last[run].fill(end - 1);
    }
    Some(last)
}
