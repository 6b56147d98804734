//! Launches the kernels of attention over the cache.

use tch::{Kind, Tensor};

use super::abi::Heads;
use super::kernels::{Pass, THREADS, WARPS};
use super::programs::{Attention, SPLITS};
use crate::error::Result;
use crate::numerics::invariant::stage::Stage;
use crate::sys::kernel::{Address, Argument};

impl Pass<'_> {
    pub(super) fn attend_to_pages(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let (Stage { model, share, .. }, settings) = (self.stage, self.stage.settings(layer));
        let (count, kv_count) = (share.heads.len(), share.kv_heads.len());
        let heads = Heads {
            layer: self.stage.slot(layer) as i32,
            count: count as i32,
            kv_count: kv_count as i32,
            phase: (share.heads.start % model.heads_per_kv()) as i32,
            window: settings.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            scale: settings.attention_scale as f32,
        };
        self.place_heads(layer, &heads, qkv)?;

        let attended = self.stage.matrix(self.tokens, width)?;
        let (batch, queries, result, width) =
            (self.batch(), Address::of(qkv), Address::of(&attended), width as i32);
        let whole: &[&dyn Argument] = &[&batch, &heads, &queries, &result, &width];
        match &self.programs.attention {
            Attention::Plain(kernel) => {
                kernel.launch(self.stream, [self.tokens, count, 1], 32, whole)?
            }
            Attention::TensorCores { prompt, .. } if self.prompt.is_some() => {
                let pages = self.tokens / crynux_protocol::step::PAGE_TOKENS;
                prompt.launch(self.stream, [count, pages, 1], 128, whole)?;
            }
            Attention::TensorCores { step, merge, .. } => {
                let scratch =
                    self.empty(Kind::Float, self.tokens * count * SPLITS, model.head_dim + 2)?;
                let partials = Address::of(&scratch);
                let grid = [kv_count * model.heads_per_kv().div_ceil(16), self.tokens, SPLITS];
                step.launch(self.stream, grid, 128, &[&batch, &heads, &queries, &partials])?;
                let arguments: &[&dyn Argument] = &[&batch, &heads, &partials, &result, &width];
                merge.launch(self.stream, [count, self.tokens, 1], model.head_dim, arguments)?;
            }
        }
        if let Some(kernel) = &self.programs.gate_heads {
            let grid = [self.tokens, (count * model.head_dim).div_ceil(THREADS), 1];
            kernel.launch(self.stream, grid, THREADS, &[&heads, &queries, &result, &width])?;
        }
        Ok(attended)
    }

    fn place_heads(&self, layer: usize, heads: &Heads, qkv: &Tensor) -> Result<()> {
        let norms = self.stage.layers[layer].head_norms.as_ref();
        let [query_scale, key_scale] =
            norms.map_or([Address::NULL; 2], |norms| norms.each_ref().map(Address::of));
        let rope = self.stage.rotations.get(self.stage.rotation_of(layer));
        let (frequencies, amplitude) = rope
            .map_or((Address::NULL, 1.0), |rope| (Address::of(&rope.table), rope.amplitude as f32));
        let epsilon = self.stage.model.norm.epsilon as f32;
        let grid = [self.tokens, ((heads.count + 2 * heads.kv_count) as usize).div_ceil(WARPS), 1];
        self.programs.place_heads.launch(
            self.stream,
            grid,
            THREADS,
            &[
                &self.batch(),
                heads,
                &Address::of(qkv),
                &query_scale,
                &key_scale,
                &frequencies,
                &amplitude,
                &epsilon,
            ],
        )
    }
}
