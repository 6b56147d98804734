//! The traits that a CPU or CUDA backend implements.

use std::ops::Range;
use std::rc::Rc;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::measure::HostReads;
use crynux_protocol::plan::{PerPool, Pool};
use tch::Tensor;

use super::blocks::BlockTable;
use super::feed_forward::Router;
use super::images::PassImages;
use super::layer::{Linear, Params};
use super::stage::Stage;
use crate::collective::{Columns, Group};
use crate::decoder::TokenConstraints;
use crate::error::Result;
use crate::kernels::Prefetch;
use crate::weights::Matrix;

/// The arithmetic of one pass. Tensors are contiguous `[tokens, columns]` in the model's dtype.
///
/// An output's bits may depend on its own token's inputs, on the model's sizes and on the phase
/// (prefill or decode). They may not depend on the other tokens, on which other outputs the rank
/// computes, or on the number of threads. A result has `width` columns, of which those past its own
/// are padding.
pub trait Kernels {
    /// Each token's picks (its top-k experts, the likeliest first) and their weights.
    type Routes;

    /// How many rows the pass's tensors have.
    fn tokens(&self) -> usize;
    /// Joins the rank's columns, which `compute` gives, with the other ranks'. A backend may send
    /// them as they are computed, and prefetch what `next` will read while it waits.
    fn gather_columns(
        &self,
        group: &Group,
        columns: &Columns,
        _next: Option<NextMatmul>,
        compute: impl FnOnce(&Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        group.all_gather_columns(&compute(self)?, columns, Prefetch::default())
    }
    /// Token embeddings, with the scale or the learned positions if the model has them.
    fn embed(&self) -> Result<Tensor>;
    fn norm(&self, input: &Tensor, scale: &Params) -> Result<Tensor>;
    /// `residual` plus the norm of `input`, all times the one element of any `factor`.
    fn add_norm(
        &self,
        residual: &Tensor,
        input: &Tensor,
        scale: &Params,
        factor: Option<&Tensor>,
    ) -> Result<Tensor>;
    fn matmul(
        &self,
        input: &Tensor,
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor>;
    /// [`Self::norm_matmul`] in one kernel, if there is one for this input and matrix.
    fn fused_norm_matmul(
        &self,
        _: (&Tensor, &Params),
        _: &Linear,
        _: Epilogue,
        _width: usize,
    ) -> Result<Option<(Tensor, Tensor)>> {
        Ok(None)
    }
    /// The matmul of the input's norm, and that norm.
    fn norm_matmul(
        &self,
        (input, scale): (&Tensor, &Params),
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<(Tensor, Tensor)> {
        if let Some(both) = self.fused_norm_matmul((input, scale), matrix, epilogue, width)? {
            return Ok(both);
        }
        let normed = self.norm(input, scale)?;
        Ok((self.matmul(&normed, matrix, epilogue, width)?, normed))
    }
    /// Applies the head norms and RoPE, stores the keys and values, attends, and gates.
    fn attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor>;
    /// Linear attention, from the convolution to the gated norm. It advances the rows' recurrent
    /// states.
    fn linear_attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor>;
    fn route(&self, router: &Router, logits: &Tensor) -> Result<Self::Routes>;
    /// Multiplies each pick's input by its expert's matrix, and gives a row per pick, token by
    /// token. `input` has a row for each token or for each pick. If `is_gated`, the outputs are
    /// paired as in a gated MLP.
    fn expert_matmul(
        &self,
        routes: &Self::Routes,
        input: &Tensor,
        matrices: &Linear,
        is_gated: bool,
        width: usize,
    ) -> Result<Tensor>;
    /// Each token's weighted sum of its picks' rows in order, and then of its row of `shared`.
    /// Neither has padding. `epilogue` is `Identity` or `AddResidual`.
    fn combine_experts(
        &self,
        routes: &Self::Routes,
        picks: &Tensor,
        shared: Option<&Tensor>,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor>;
    /// The tokens whose logits are wanted: a chunk's last, or all of a decode pass.
    fn last_tokens(&self, hidden: Tensor) -> Result<Tensor>;
}

/// The matrix that a pass multiplies after an all-gather.
#[derive(Clone, Copy)]
pub struct NextMatmul<'a> {
    pub matrix: &'a Matrix,
    pub is_gated: bool,
}

/// What is applied to a matmul's outputs after the bias.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Identity,
    /// The model's activation. In a gated MLP, that of the first half times the second half.
    Activate,
    /// Adds to the residual stream's columns from `first_column` on.
    AddResidual {
        residual: &'a Tensor,
        first_column: usize,
    },
    /// Leaves the outputs in float32, soft-capped if the model says so.
    Logits,
}

/// One sequence of a task.
pub struct Row<State> {
    pub job: Rc<Job>,
    /// Which of the job's rows it is. A draw is a function of the seed, this and the position.
    pub index: usize,
    pub blocks: PerPool<BlockTable>,
    pub state: State,
}

impl<State> Row<State> {
    /// The row's state in linear attention, if the stage has any.
    pub fn recurrent_state(&self) -> Option<&Tensor> {
        self.blocks[Pool::States].first()?.as_deref()
    }

    /// Clears the recurrent state before a prompt's first chunk.
    pub fn prepare_for(&self, chunk: &Range<usize>) -> Result<()> {
        if let Some(state) = self.recurrent_state().filter(|_| chunk.start == 0) {
            let _ = state.shallow_clone().f_zero_()?;
        }
        Ok(())
    }
}

/// Consecutive positions of one row, each of which samples a token.
pub struct RowSpan<'a, State> {
    pub row: &'a mut Row<State>,
    pub positions: Range<usize>,
    /// Each position's input. Without any, the only position takes the token last sampled.
    pub tokens: Vec<Token>,
    /// Each position's constraints.
    pub constraints: Vec<TokenConstraints>,
    pub draw: Draw,
    /// Whether every input but the first is a draft, as in `SpanKind::Verify`. Each position is
    /// computed and sampled as if the inputs before it were right. The row's penalties take only
    /// the tokens up to the first that differs from the next input. Its recurrent state takes only
    /// the positions before its next span, whose inputs are always given.
    pub has_drafts: bool,
}

/// What the sampler does with a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Draw {
    /// Draws its tokens, and records them in the row's state.
    Recorded,
    /// Draws the token of its only position, and leaves the row's state as it is.
    Trial,
    /// Passes over it, which leaves its tokens undefined.
    Skipped,
}

/// What a pass takes besides its rows.
#[derive(Clone, Copy, Default)]
pub struct PassOptions<'a> {
    /// Only for a prompt's chunk.
    pub images: Option<PassImages<'a>>,
    /// For a prediction head, the hidden state that goes with each token.
    pub hidden: Option<&'a Tensor>,
    /// Whether the pass ends once the last layer has filled its cache, and gives no output.
    pub only_fills_cache: bool,
}

/// What a pass gives on a rank that samples. The next pass may overwrite it.
pub struct PassOutput {
    /// `[positions, vocab]` in float32, before any filter. A prompt's chunk has only its last.
    pub logits: Tensor,
    /// Every position's hidden state after the final norm, if [`Stage::gives_hidden_states`].
    pub hidden: Option<Tensor>,
}

/// The output and the sampled tokens of a pass, span by span. The next pass may overwrite both.
pub struct SampledBatch {
    pub output: PassOutput,
    /// `[positions]` in int64, on the device. -1 marks NaN logits, or a draw from probabilities that
    /// are not finite.
    pub tokens: Tensor,
}

pub trait Backend: Sized {
    /// What is kept of a row between steps: its last token, whether it has ended (after which it
    /// gives the pad token), and the tokens that its penalties have seen.
    type State;

    fn new(stage: &Stage) -> Result<Self>;
    fn state(&self, stage: &Stage, job: &Job) -> Result<Self::State>;
    /// Runs a chunk of the prompt, which starts on a page.
    fn prefill(
        &mut self,
        stage: &Stage,
        group: &Group,
        row: &mut Row<Self::State>,
        positions: &Range<usize>,
        options: PassOptions,
    ) -> Result<Option<PassOutput>>;
    /// Samples the logits of at most `BATCH_ROWS` positions. Returns [`SampledBatch::tokens`].
    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        spans: &mut [RowSpan<Self::State>],
    ) -> Result<Tensor>;
    /// Runs and samples at most `BATCH_ROWS` generated positions.
    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        spans: &mut [RowSpan<Self::State>],
        options: PassOptions,
    ) -> Result<Option<SampledBatch>>;
    /// Drops whatever holds the generation's communicator.
    fn end_generation(&mut self) {}
    /// See [`crate::decoder::Model::take_host_reads`].
    fn take_host_reads(&self) -> Result<HostReads> {
        Ok(HostReads::default())
    }
}
