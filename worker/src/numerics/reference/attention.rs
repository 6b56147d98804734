//! Attention over a task's cache. Its kernel depends on the exact length, so it stays outside
//! the graphs.

use crynux_protocol::job::Job;
use tch::{Kind, Tensor};

use super::stage::Stage;
use crate::error::Result;

/// Above this width transformers repeats the KV heads itself.
const WIDEST_GROUPED_HEAD: usize = 256;

/// One layer's new queries, keys and values, each `[rows, heads, positions, head_dim]`.
pub struct Heads {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
}

/// One task's keys and values, with room for all that it may generate.
pub struct Cache {
    /// For each layer, keys and values of `[rows, kv_heads, positions, head_dim]`.
    layers: Vec<[Tensor; 2]>,
    /// How many positions every layer holds.
    pub length: i64,
}

impl Cache {
    pub fn new(stage: &Stage, job: &Job) -> Result<Self> {
        let kv_heads = stage.share.kv_heads.len();
        let shape = [job.rows, kv_heads, job.cached_positions(), stage.model.head_dim];
        let half = || Tensor::f_empty(shape.map(|size| size as i64), stage.options());
        let layers = stage.layers.iter().map(|_| Ok([half()?, half()?]));
        Ok(Self { layers: layers.collect::<Result<_>>()?, length: 0 })
    }

    /// Stores the new keys and values and attends. The result has the shape of the queries.
    pub fn attend(&self, stage: &Stage, layer: usize, heads: &Heads) -> Result<Tensor> {
        let settings = stage.model.layers[stage.share.layers.start + layer];
        let (rows, _, new, _) = heads.query.size4()?;
        let window = settings.window.map_or(i64::MAX, |window| window as i64);
        let visible = self.length.min(window - 1) + new;
        let append = |cache: &Tensor, fresh: &Tensor| {
            cache.f_narrow(2, self.length, new)?.f_copy_(fresh)?;
            cache.f_narrow(2, self.length + new - visible, visible)
        };
        let [keys, values] = &self.layers[layer];
        let (mut keys, mut values) = (append(keys, &heads.key)?, append(values, &heads.value)?);

        // A full window brings a mask even where it hides nothing, and the mask another kernel.
        let mask = (visible >= window).then(|| window_mask(stage, rows, new, visible, window));
        let mask = mask.transpose()?;
        let mut repeats = stage.model.heads_per_kv() as i64;
        if repeats > 1 && (mask.is_some() || stage.model.head_dim > WIDEST_GROUPED_HEAD) {
            (keys, values) = (repeat_heads(&keys, repeats)?, repeat_heads(&values, repeats)?);
            repeats = 1;
        }
        let causal = new > 1 && mask.is_none();
        let scale = settings.attention_scale;
        let attend = Tensor::f_scaled_dot_product_attention;
        Ok(attend(&heads.query, &keys, &values, mask, 0.0, causal, scale, repeats > 1)?)
    }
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
