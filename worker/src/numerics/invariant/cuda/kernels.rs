//! [`Kernels`] on a card: launches the kernels of one pass.

use tch::{Kind, Tensor};

use super::abi::{self, Batch, EpilogueArgs, NormArgs};
use super::attention::SpanLayout;
use super::experts::Routes;
use super::host_experts::HostExperts;
use super::narrow::{NARROW_TOKENS, Scheduler};
use super::packed::PackedPrograms;
use super::prefill_matmul::PrefillMatmuls;
use super::programs::{NORM_THREADS, Programs};
use crate::collective::{Columns, Group, Put};
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::{Epilogue, Kernels, NextMatmul};
use crate::numerics::invariant::feed_forward::Router;
use crate::numerics::invariant::layer::{Linear, Params};
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Argument};
use crate::weights::Segment;

/// The block size of kernels in which each thread or warp works alone.
pub const THREADS: usize = 256;
pub const WARPS: usize = THREADS / 32;

#[derive(Clone, Copy)]
pub struct CudaKernels<'a> {
    pub stage: &'a Stage,
    pub programs: &'a Programs,
    pub packed: &'a PackedPrograms,
    pub prefill_matmuls: &'a PrefillMatmuls,
    pub host_experts: Option<&'a HostExperts>,
    pub stream: Stream,
    pub sequences: Address,
    /// The number of tokens, which in a prefill is padded to whole pages.
    pub tokens: usize,
    /// The token ids of a prompt's chunk, or `None` in a decode pass.
    pub prompt: Option<&'a Tensor>,
    /// For each token of a chunk with pictures, the last position that it may see.
    pub last_visible: Option<&'a Tensor>,
    pub spans: SpanLayout,
    pub narrow: Scheduler,
    pub group: Option<&'a Group>,
    /// The rank's columns of the result, if the kernel that computes them may also send them.
    pub sent_columns: Option<usize>,
}

impl CudaKernels<'_> {
    /// `scratch` is at least as large as `logits`.
    pub fn sample(&self, logits: &Tensor, scratch: &Tensor) -> Result<Tensor> {
        let tokens = Tensor::f_empty([self.tokens as i64], (Kind::Int64, logits.device()))?;
        let [logits, copy, chosen] = [logits, scratch, &tokens].map(Address::of);
        let arguments: &[&dyn Argument] = &[&self.sequences, &logits, &copy, &chosen];
        self.programs.sample.launch(self.stream, [self.tokens, 1, 1], 1024, arguments)?;
        Ok(tokens)
    }

    pub(super) fn batch(&self) -> Batch {
        let [prompt, last_visible] =
            [self.prompt, self.last_visible].map(|it| it.map_or(Address::NULL, Address::of));
        Batch { sequences: self.sequences, prompt, last_visible }
    }

    /// For the last kernel of a step, which fills `result`.
    pub(super) fn put(&self, result: &Tensor) -> Put {
        let sender = self.group.zip(self.sent_columns);
        sender.and_then(|(group, columns)| group.put(result, columns)).unwrap_or_default()
    }

    pub(super) fn norm_args(&self, scale: &Params, result: &Tensor) -> NormArgs {
        NormArgs {
            scale: Address::of(&scale.weight),
            bias: Address::or_null(&scale.bias),
            factor: Address::NULL,
            result: Address::of(result),
            epsilon: self.stage.model.norm.epsilon as f32,
        }
    }

    fn launch_norm(
        &self,
        input: &Tensor,
        scale: &Params,
        [residual, factor]: [Address; 2],
    ) -> Result<Tensor> {
        let (grid, result) = ([input.size2()?.0 as usize, 1, 1], input.f_empty_like()?);
        let args = NormArgs { factor, ..self.norm_args(scale, &result) };
        let arguments: &[&dyn Argument] = &[&Address::of(input), &args, &residual];
        self.programs.norm.launch(self.stream, grid, NORM_THREADS, arguments).map(|()| result)
    }

    pub(super) fn empty(&self, kind: Kind, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (kind, self.stage.device.torch()))?)
    }
}

/// The arguments for an epilogue with no bias.
pub fn epilogue_args(
    epilogue: Epilogue,
    result: &Tensor,
    outputs: usize,
    width: usize,
) -> EpilogueArgs {
    let (kind, residual) = match epilogue {
        Epilogue::Identity => (abi::EpilogueKind::Identity, Address::NULL),
        Epilogue::Activate => (abi::EpilogueKind::Activate, Address::NULL),
        Epilogue::AddResidual { residual, first_column } => {
            (abi::EpilogueKind::AddResidual, Address::of_element(residual, first_column))
        }
        Epilogue::Logits => (abi::EpilogueKind::Logits, Address::NULL),
    };
    let (result, outputs, width) = (Address::of(result), outputs as i32, width as i32);
    EpilogueArgs {
        bias: Address::NULL,
        residual,
        result,
        outputs,
        width,
        kind,
        bias_stride: 0,
        put: Put::default(),
    }
}

impl Kernels for CudaKernels<'_> {
    type Routes = Routes;

    fn tokens(&self) -> usize {
        self.tokens
    }

    fn embed(&self) -> Result<Tensor> {
        let hidden = self.stage.matrix(self.tokens, self.stage.model.hidden)?;
        let table = match self.stage.embedding.as_ref().map(|table| &table.segments[..]) {
            Some([Segment::Dense(table)]) => Address::of(table),
            Some([Segment::Packed(table)]) => {
                self.look_up_rows(table, &hidden)?;
                Address::NULL
            }
            _ => return Err(Error::fault("the stage has no embedding")),
        };
        let positions = Address::or_null(&self.stage.position_embedding);
        let arguments: &[&dyn Argument] =
            &[&self.batch(), &table, &positions, &Address::of(&hidden)];
        self.programs.embed.launch(self.stream, [self.tokens, 1, 1], 1024, arguments)?;
        Ok(hidden)
    }

    fn gather_columns(
        &self,
        group: &Group,
        columns: &Columns,
        next: Option<NextMatmul>,
        compute: impl FnOnce(&Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        // Wider kernels store several columns at once, which they cannot send as they are.
        let is_narrow = self.prompt.is_none() && self.tokens <= NARROW_TOKENS;
        let sent_columns = is_narrow.then(|| columns.of_rank(group.rank()));
        let part = compute(&Self { sent_columns, ..*self })?;
        let next = next.filter(|_| is_narrow).map(|next| self.narrow.prefetch(next));
        group.all_gather_columns(&part, columns, next.unwrap_or_default())
    }

    fn norm(&self, input: &Tensor, scale: &Params) -> Result<Tensor> {
        self.launch_norm(input, scale, [Address::NULL; 2])
    }

    fn add_norm(
        &self,
        residual: &Tensor,
        input: &Tensor,
        scale: &Params,
        factor: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.launch_norm(
            input,
            scale,
            [Address::of(residual), factor.map_or(Address::NULL, Address::of)],
        )
    }

    fn fused_norm_matmul(
        &self,
        (input, scale): (&Tensor, &Params),
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Option<(Tensor, Tensor)>> {
        self.launch_norm_matmul((input, scale), matrix, epilogue, width)
    }

    fn matmul(
        &self,
        input: &Tensor,
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        self.launch_matmul(input, matrix, epilogue, width)
    }

    fn attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        self.paged_attention(layer, &qkv, width)
    }

    fn linear_attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        self.launch_linear_attention(layer, &qkv, width)
    }

    fn route(&self, router: &Router, logits: &Tensor) -> Result<Routes> {
        self.choose_experts(router, logits)
    }

    fn expert_matmul(
        &self,
        routes: &Routes,
        input: &Tensor,
        matrices: &Linear,
        is_gated: bool,
        width: usize,
    ) -> Result<Tensor> {
        self.launch_expert_matmul(routes, input, matrices, is_gated, width)
    }

    fn combine_experts(
        &self,
        routes: &Routes,
        picks: &Tensor,
        shared: Option<&Tensor>,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        self.launch_combine_experts(routes, picks, shared, epilogue, width)
    }

    fn last_tokens(&self, hidden: Tensor) -> Result<Tensor> {
        Ok(match self.prompt {
            Some(prompt) => hidden.f_narrow(0, prompt.size1()? - 1, 1)?,
            None => hidden,
        })
    }
}
