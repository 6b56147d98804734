//! A task's KV cache, and attention over it. Attention's kernel depends on the exact length, so it
//! stays outside the graphs.

use std::collections::{BTreeMap, BTreeSet};

use crynux_protocol::description::Attention;
use crynux_protocol::job::Job;
use tch::{Kind, Tensor};

use super::picture_mask::PictureRuns;
use super::recurrent_states::RecurrentStates;
use super::stage::Stage;
use crate::error::Result;
use crate::sys::kernel::Address;

/// Above this width transformers repeats the KV heads itself.
const MAX_GQA_HEAD_DIM: usize = 256;
/// How much of a cache is copied aside at once to reorder it. The planner's reserve covers this.
const REORDERED_BYTES: usize = 32 << 20;
/// How many numbers a [`KvCache::cache_info`] has.
pub const CACHE_INFO_LEN: usize = 4;

/// One layer's new queries, keys and values, each `[rows, heads, positions, head_dim]`.
pub struct AttentionInput {
    pub settings: Attention,
    /// Which of the cache's layers they belong to.
    pub slot: usize,
    /// `[heads]`
    pub sinks: Option<Tensor>,
    pub query: Tensor,
    /// Keys and values, unless a kernel has already put them in the cache.
    pub unstored: Option<[Tensor; 2]>,
}

/// One task's keys and values, with room for all that it may generate.
pub struct KvCache {
    /// `[2 × layers, rows, kv_heads, positions, head_dim]`, for each shape that the layers' heads
    /// have. Linear layers have no part in them.
    blocks: Vec<Tensor>,
    /// The blocks' keys and values, for each layer.
    halves: Vec<Tensor>,
    capacity: i64,
    /// How many positions every layer holds.
    pub length: i64,
    /// How far a new token's position is past its index in the cache. Images make this negative.
    position_offset: i64,
    pub states: RecurrentStates,
    pictures: Option<PictureRuns>,
}

impl KvCache {
    pub fn new(stage: &Stage, job: &Job) -> Result<Self> {
        let (prompt, capacity) = (job.prompt.len(), job.cached_positions());
        let shapes = Vec::from_iter(stage.shard.layers.clone().filter_map(|layer| {
            let head_dim = stage.model.layers[layer].attention()?.head_dim;
            Some([stage.shard.layer_shards[layer].kv_heads.len(), head_dim])
        }));
        let (mut blocks, mut halves) = (Vec::new(), BTreeMap::new());
        for heads @ [kv_heads, head_dim] in BTreeSet::from_iter(shapes.iter().copied()) {
            let slots = (0..2 * shapes.len()).filter(|half| shapes[half / 2] == heads);
            let shape = [slots.clone().count(), job.rows, kv_heads, capacity, head_dim];
            let block = Tensor::f_empty(shape.map(|size| size as i64), stage.options())?;
            halves.extend(slots.zip(block.f_unbind(0)?));
            blocks.push(block);
        }
        Ok(Self {
            halves: halves.into_values().collect(),
            blocks,
            capacity: capacity as i64,
            length: 0,
            position_offset: i64::from(job.positions_at(prompt)[0]) - prompt as i64,
            states: RecurrentStates::new(stage, job.rows)?,
            pictures: PictureRuns::of(&stage.model, job),
        })
    }

    /// Where the next keys and values go, as the fused kernel reads it, and then the position of
    /// a token that follows the prompt.
    pub fn cache_info(&self) -> [i64; CACHE_INFO_LEN] {
        [
            self.length,
            self.blocks.first().map_or(Address::NULL, Address::of).into(),
            self.capacity,
            self.length + self.position_offset,
        ]
    }

    /// Gives each row the cache of its parent, in place. The prompt moves too, since the rows of a
    /// prefill need not agree in every bit.
    pub fn reorder(&mut self, parents: &Tensor) -> Result<()> {
        for block in &self.blocks {
            let bytes = block.numel() * block.kind().elt_size_in_bytes();
            let positions = (REORDERED_BYTES * self.capacity as usize / bytes.max(1)).max(1);
            for mut part in block.f_narrow(3, 0, self.length)?.f_split(positions as i64, 3)? {
                part.f_copy_(&part.f_index_select(1, parents)?)?;
            }
        }
        self.states.reorder(parents)
    }

    /// The result has the shape of the queries.
    pub fn attend(&self, stage: &Stage, heads: &AttentionInput) -> Result<Tensor> {
        let settings = heads.settings;
        let (rows, _, new, _) = heads.query.size4()?;
        let halves = &self.halves[2 * heads.slot..][..2];
        for (half, fresh) in halves.iter().zip(heads.unstored.iter().flatten()) {
            half.f_narrow(2, self.length, new)?.f_copy_(fresh)?;
        }
        let window = settings.window.map_or(i64::MAX, |window| window as i64);
        let visible = self.length.min(window - 1) + new;
        let seen = |half: &Tensor| half.f_narrow(2, self.length + new - visible, visible);
        let (mut keys, mut values) = (seen(&halves[0])?, seen(&halves[1])?);

        if let Some(sinks) = &heads.sinks {
            let mask = (new > 1).then(|| window_mask(stage, 1, new, visible, window.min(visible)));
            return attend_with_sinks(heads, [keys, values], sinks, mask.transpose()?);
        }

        // A full window brings a mask even where it hides nothing, and the mask selects another
        // kernel.
        let mask = match &self.pictures {
            Some(pictures) if settings.sees_whole_pictures && self.length == 0 => {
                Some(pictures.mask(stage.device.torch(), rows, new, window))
            }
            _ => (visible >= window).then(|| window_mask(stage, rows, new, visible, window)),
        };
        let mask = mask.transpose()?;
        let mut repeats = settings.heads_per_kv() as i64;
        if repeats > 1 && (mask.is_some() || settings.head_dim > MAX_GQA_HEAD_DIM) {
            (keys, values) = (repeat_heads(&keys, repeats)?, repeat_heads(&values, repeats)?);
            repeats = 1;
        }
        let causal = new > 1 && mask.is_none();
        let scale = settings.scale;
        let attend = Tensor::f_scaled_dot_product_attention;
        Ok(attend(&heads.query, &keys, &values, mask, 0.0, causal, scale, repeats > 1)?)
    }
}

/// No fused kernel takes sinks, so transformers spells attention out, in the model's dtype.
fn attend_with_sinks(
    AttentionInput { settings, query, .. }: &AttentionInput,
    [keys, values]: [Tensor; 2],
    sinks: &Tensor,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let ((rows, _, new, _), visible) = (query.size4()?, keys.size4()?.2);
    let repeated = |heads| -> Result<_> {
        Ok(repeat_heads(heads, settings.heads_per_kv() as i64)?.f_contiguous()?)
    };
    let mut scores = query.f_contiguous()?.f_matmul(&repeated(&keys)?.f_transpose(2, 3)?)?;
    scores = scores.f_mul_scalar_(settings.scale)?;
    if let Some(mask) = mask {
        scores = scores.f_masked_fill_(&mask.f_logical_not()?, f64::NEG_INFINITY)?;
    }
    let sinks = sinks.f_view([1, -1, 1, 1])?.f_expand([rows, -1, new, 1], false)?;
    scores = Tensor::f_cat(&[scores, sinks], -1)?;
    // The softmax does this too, but without rounding the differences.
    scores = scores.f_sub_(&scores.f_amax(-1, true)?)?;
    scores = scores.f_softmax(-1, query.kind())?;
    Ok(scores.f_narrow(-1, 0, visible)?.f_matmul(&repeated(&values)?)?)
}

fn window_mask(stage: &Stage, rows: i64, new: i64, visible: i64, window: i64) -> Result<Tensor> {
    let all = Tensor::f_ones([new, visible], (Kind::Bool, stage.device.torch()))?;
    let band = all.f_tril(visible - new)?.f_triu(visible - new - window + 1)?;
    Ok(band.f_expand([rows, 1, new, visible], false)?)
}

fn repeat_heads(heads: &Tensor, repeats: i64) -> Result<Tensor> {
    let spread = heads.f_unsqueeze(2)?.f_expand([-1, -1, repeats, -1, -1], false)?;
    Ok(spread.f_flatten(1, 2)?)
}
