//! Launches the kernels of `linear_attention.cu`.

use tch::{Kind, Tensor};

use super::abi::LinearHeadLayout;
use super::kernels::{CudaKernels, THREADS, WARPS};
use super::programs::TEAM;
use crate::error::{Error, Result};
use crate::sys::kernel::Address;

const RULE_THREADS: usize = 128;

impl CudaKernels<'_> {
    pub(super) fn launch_linear_attention(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let (shard, weights) = self.stage.linear_attention(layer)?;
        let kernels = self.programs.linear.as_ref();
        let kernels = kernels.ok_or_else(|| Error::fault("the model has no linear attention"))?;
        let heads = LinearHeadLayout {
            offset: (self.stage.slot(layer) * shard.state_size()) as i32,
            key_count: shard.key_heads as i32,
            value_count: shard.value_heads as i32,
            group_offset: shard.group_offset as i32,
        };
        let floats = |columns| self.empty(Kind::Float, self.tokens, columns);
        let scratch =
            [floats(shard.channels())?, floats(2 * shard.value_heads)?, floats(shard.values())?];
        let [conv_out, rates, output] = scratch.each_ref().map(Address::of);
        let [conv_weight, dt_bias, a_log, scale] =
            [&weights.conv_weight, &weights.dt_bias, &weights.a_log, &weights.norm]
                .map(Address::of);
        let (batch, qkv, attended) =
            (self.batch(), Address::of(qkv), self.stage.matrix(self.tokens, width)?);

        kernels.causal_conv.launch(
            self.stream,
            [self.tokens, (2 * shard.key_heads + shard.value_heads).div_ceil(WARPS), 1],
            THREADS,
            &[&batch, &heads, &qkv, &conv_weight, &dt_bias, &a_log, &conv_out, &rates],
        )?;
        let sequences = if self.prompt.is_some() { 1 } else { self.tokens };
        kernels.delta_rule.launch(
            self.stream,
            [(shard.values() * TEAM).div_ceil(RULE_THREADS), sequences, 1],
            RULE_THREADS,
            &[&batch, &heads, &qkv, &conv_out, &rates, &output],
        )?;
        let (epsilon, result) = (self.stage.model.norm.epsilon as f32, Address::of(&attended));
        kernels.gated_norm.launch(
            self.stream,
            [self.tokens, shard.value_heads.div_ceil(WARPS), 1],
            THREADS,
            &[&batch, &heads, &qkv, &output, &scale, &epsilon, &result, &(width as i32)],
        )?;
        Ok(attended)
    }
}
