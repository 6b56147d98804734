//! Launches the kernels of `linear_attention.cu`.

use tch::{Kind, Tensor};

use super::abi::LinearHeads;
use super::kernels::{Pass, THREADS, WARPS};
use super::programs::TEAM;
use crate::error::{Error, Result};
use crate::sys::kernel::Address;

const RULE_THREADS: usize = 128;

impl Pass<'_> {
    pub(super) fn attend_linearly(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let (share, weights) = self.stage.recurrence(layer)?;
        let kernels = self.programs.linear.as_ref();
        let kernels = kernels.ok_or_else(|| Error::fault("the model has no linear attention"))?;
        let heads = LinearHeads {
            offset: (self.stage.slot(layer) * share.memory()) as i32,
            key_count: share.key_heads as i32,
            value_count: share.value_heads as i32,
            phase: share.phase as i32,
        };
        let floats = |columns| self.empty(Kind::Float, self.tokens, columns);
        let scratch =
            [floats(share.channels())?, floats(2 * share.value_heads)?, floats(share.values())?];
        let [mixed, rates, read] = scratch.each_ref().map(Address::of);
        let [taps, time_step_bias, decay, scale] =
            [&weights.taps, &weights.time_step_bias, &weights.decay, &weights.norm]
                .map(Address::of);
        let (batch, qkv, attended) =
            (self.batch(), Address::of(qkv), self.stage.matrix(self.tokens, width)?);

        kernels.convolve.launch(
            self.stream,
            [self.tokens, (2 * share.key_heads + share.value_heads).div_ceil(WARPS), 1],
            THREADS,
            &[&batch, &heads, &qkv, &taps, &time_step_bias, &decay, &mixed, &rates],
        )?;
        let sequences = if self.prompt.is_some() { 1 } else { self.tokens };
        kernels.delta_rule.launch(
            self.stream,
            [(share.values() * TEAM).div_ceil(RULE_THREADS), sequences, 1],
            RULE_THREADS,
            &[&batch, &heads, &mixed, &rates, &read],
        )?;
        let (epsilon, result) = (self.stage.model.norm.epsilon as f32, Address::of(&attended));
        kernels.gated_norm.launch(
            self.stream,
            [self.tokens, share.value_heads.div_ceil(WARPS), 1],
            THREADS,
            &[&batch, &heads, &qkv, &read, &scale, &epsilon, &result, &(width as i32)],
        )?;
        Ok(attended)
    }
}
