//! Launches the kernels of `linear_attention.cu`.

use crynux_protocol::plan::Pool;
use tch::{Kind, Tensor};

use super::abi::LinearHeadLayout;
use super::attention::SpanLayout;
use super::kernels::{CudaKernels, THREADS, WARPS};
use super::programs::{LinearAttentionKernels, TEAM};
use super::rows::RowState;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::RowSpan;
use crate::numerics::invariant::linear_attention::LinearAttentionShard;
use crate::sys::kernel::Address;

const RULE_THREADS: usize = 128;

/// What a span with drafts would do to its row's recurrent state. It waits for the row's next span,
/// whose start shows how many of the drafts were accepted.
pub struct UnconfirmedUpdates {
    first_position: usize,
    /// The kernels' `StateUpdate`s, as `[positions, layers × update_size]` floats.
    updates: Tensor,
}

impl UnconfirmedUpdates {
    pub fn address(&self) -> Address {
        Address::of(&self.updates)
    }
}

/// The blocks that have a team for each value.
fn rule_blocks(shard: &LinearAttentionShard) -> usize {
    shard.value_heads * (shard.model.value_dim * TEAM).div_ceil(RULE_THREADS)
}

impl CudaKernels<'_> {
    /// Brings the row's recurrent state up to the span's start, if its last span had drafts.
    pub(super) fn confirm_updates(&self, span: &mut RowSpan<RowState>) -> Result<()> {
        let Some(UnconfirmedUpdates { first_position, updates }) =
            span.row.state.unconfirmed.take()
        else {
            return Ok(());
        };
        let state = span.row.recurrent_state().map(Address::of);
        let accepted = span.positions.start.checked_sub(first_position);
        let accepted = accepted.filter(|&count| count as i64 <= updates.size()[0]);
        let (Some(shard), Some(state), Some(accepted)) = (self.stage.linear(), state, accepted)
        else {
            return Err(Error::fault("a span does not follow its drafts"));
        };
        let heads = self.linear_heads(&shard, 0);
        self.linear_kernels()?.apply_updates.launch(
            self.stream,
            [rule_blocks(&shard), heads.layers as usize, 1],
            RULE_THREADS,
            &[&heads, &state, &Address::of(&updates), &(accepted as i32)],
        )
    }

    /// Makes room for the updates of a span with drafts.
    pub(super) fn reserve_updates(&self, span: &mut RowSpan<RowState>) -> Result<()> {
        let has_updates = span.has_drafts && span.row.recurrent_state().is_some();
        let Some(shard) = self.stage.linear().filter(|_| has_updates) else { return Ok(()) };
        let heads = self.linear_heads(&shard, 0);
        let size = heads.layers as usize * heads.update_size as usize;
        let updates = self.empty(Kind::Float, span.positions.len(), size)?;
        let first_position = span.positions.start;
        span.row.state.unconfirmed = Some(UnconfirmedUpdates { first_position, updates });
        Ok(())
    }

    fn linear_kernels(&self) -> Result<&LinearAttentionKernels> {
        let kernels = self.programs.linear.as_ref();
        kernels.ok_or_else(|| Error::fault("the model has no linear attention"))
    }

    fn linear_heads(&self, shard: &LinearAttentionShard, slot: usize) -> LinearHeadLayout {
        let input_bytes = shard.channels() * self.stage.kind.elt_size_in_bytes();
        let floats = shard.keys() + shard.values() + shard.value_heads;
        LinearHeadLayout {
            layer: slot as i32,
            layers: self.stage.layers_in(Pool::States) as i32,
            state_size: shard.state_size() as i32,
            // Keys are loaded four at a time.
            update_size: (floats + input_bytes.div_ceil(size_of::<f32>())).next_multiple_of(4)
                as i32,
            key_count: shard.key_heads as i32,
            value_count: shard.value_heads as i32,
            group_offset: shard.group_offset as i32,
        }
    }

    pub(super) fn launch_linear_attention(
        &self,
        layer: usize,
        qkv: &Tensor,
        width: usize,
    ) -> Result<Tensor> {
        let (shard, weights) = self.stage.linear_attention(layer)?;
        let (kernels, heads) =
            (self.linear_kernels()?, self.linear_heads(&shard, self.stage.slot(layer)));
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
        let is_one_span = self.prompt.is_some() || self.spans == SpanLayout::OneSpan;
        let sequences = if is_one_span { 1 } else { self.tokens };
        kernels.delta_rule.launch(
            self.stream,
            [rule_blocks(&shard), sequences, 1],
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
