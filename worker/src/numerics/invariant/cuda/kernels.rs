//! Launches the kernels of one pass.

use tch::{Kind, Tensor};

use super::abi::{self, Batch, Epilogue};
use super::experts::Routes;
use super::prefill_matmul::PromptProducts;
use super::programs::{NORM_THREADS, PRODUCT_WARPS, Products, Programs};
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::{Kernels, Then};
use crate::numerics::invariant::layer::Affine;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Argument};

/// For kernels in which each thread or warp works alone.
pub const THREADS: usize = 256;
pub const WARPS: usize = THREADS / 32;

pub struct Pass<'a> {
    pub stage: &'a Stage,
    pub programs: &'a Programs,
    pub prompt_products: &'a PromptProducts,
    pub stream: Stream,
    pub sequences: Address,
    /// In a prefill, padded to whole pages.
    pub tokens: usize,
    /// `None` in a decode step.
    pub prompt: Option<&'a Tensor>,
}

impl Pass<'_> {
    pub fn sample(&self, logits: &Tensor) -> Result<Tensor> {
        let scratch = logits.f_empty_like()?;
        let tokens = Tensor::f_empty([self.tokens as i64], (Kind::Int64, logits.device()))?;
        let [logits, copy, chosen] = [logits, &scratch, &tokens].map(Address::of);
        let arguments: &[&dyn Argument] = &[&self.sequences, &logits, &copy, &chosen];
        self.programs.sample.launch(self.stream, [self.tokens, 1, 1], 1024, arguments)?;
        Ok(tokens)
    }

    pub(super) fn batch(&self) -> Batch {
        Batch { sequences: self.sequences, prompt: self.prompt.map_or(Address::NULL, Address::of) }
    }

    pub(super) fn empty(&self, kind: Kind, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (kind, self.stage.device.torch()))?)
    }

    /// Applies the epilogue to a prompt's rounded sums.
    pub(super) fn finish(
        &self,
        products: &Products,
        sums: &Tensor,
        epilogue: &Epilogue,
    ) -> Result<()> {
        let sizes = [epilogue.outputs as usize, epilogue.width as usize, self.stage.model.hidden];
        let in_eights =
            sizes.iter().all(|size| size.is_multiple_of(8)) && epilogue.residual.is_aligned(16);
        let (kernel, columns) =
            if in_eights { (&products.finish_by_8, 8) } else { (&products.finish_by_1, 1) };
        let grid = [sums.size2()?.0 as usize, sizes[0].div_ceil(THREADS * columns), 1];
        kernel.launch(self.stream, grid, THREADS, &[&Address::of(sums), epilogue])
    }
}

/// With no bias.
pub fn epilogue_of(then: Then, result: &Tensor, outputs: usize, width: usize) -> Epilogue {
    let (then, residual) = match then {
        Then::Keep => (abi::Then::Keep, Address::NULL),
        Then::Activate => (abi::Then::Activate, Address::NULL),
        Then::AddTo { residual, first_column } => {
            (abi::Then::AddToResidual, Address::of_element(residual, first_column))
        }
        Then::Logits => (abi::Then::Logits, Address::NULL),
    };
    let (result, outputs, width) = (Address::of(result), outputs as i32, width as i32);
    Epilogue { bias: Address::NULL, residual, result, outputs, width, then }
}

impl Kernels for Pass<'_> {
    type Routes = Routes;

    fn tokens(&self) -> usize {
        self.tokens
    }

    fn embed(&self) -> Result<Tensor> {
        let hidden = self.stage.matrix(self.tokens, self.stage.model.hidden)?;
        let [table, positions] =
            [&self.stage.embedding, &self.stage.position_embedding].map(Address::or_null);
        let arguments: &[&dyn Argument] =
            &[&self.batch(), &table, &positions, &Address::of(&hidden)];
        self.programs.embed.launch(self.stream, [self.tokens, 1, 1], 1024, arguments)?;
        Ok(hidden)
    }

    fn norm(&self, input: &Tensor, scale: &Affine) -> Result<Tensor> {
        let (tokens, output) = (input.size2()?.0 as usize, input.f_empty_like()?);
        let [input, weight, result] = [input, &scale.weight, &output].map(Address::of);
        let (bias, epsilon) = (Address::or_null(&scale.bias), self.stage.model.norm.epsilon as f32);
        self.programs.norm.launch(
            self.stream,
            [tokens, 1, 1],
            NORM_THREADS,
            &[&input, &weight, &bias, &result, &epsilon],
        )?;
        Ok(output)
    }

    fn add_norm(&self, residual: &Tensor, input: &Tensor, scale: &Affine) -> Result<Tensor> {
        let kernel = self.programs.add_norm.as_ref();
        let kernel = kernel.ok_or_else(|| Error::fault("the model does not normalise results"))?;
        let output = input.f_empty_like()?;
        let [input, weight, result, residual] =
            [input, &scale.weight, &output, residual].map(Address::of);
        let (bias, epsilon) = (Address::or_null(&scale.bias), self.stage.model.norm.epsilon as f32);
        let arguments: &[&dyn Argument] = &[&input, &weight, &bias, &result, &epsilon, &residual];
        kernel.launch(self.stream, [self.tokens, 1, 1], NORM_THREADS, arguments)?;
        Ok(output)
    }

    fn product(&self, input: &Tensor, matrix: &Affine, then: Then, width: usize) -> Result<Tensor> {
        let (tokens, depth) =
            input.size2().map(|(tokens, depth)| (tokens as usize, depth as usize))?;
        let matrix_rows = matrix.weight.size2()?.0 as usize;
        let is_paired = matches!(then, Then::Activate) && self.stage.model.gated_mlp;
        let outputs = if is_paired { matrix_rows / 2 } else { matrix_rows };
        let products = self.programs.products.as_ref().filter(|_| depth.is_multiple_of(8));

        // A prompt's logits are those of one token, and are computed like a step's.
        let of_prompt = products.filter(|_| self.prompt.is_some() && !matches!(then, Then::Logits));
        let sums = of_prompt
            .map(|products| self.prompt_products.multiply(&products.prompt, input, &matrix.weight));
        let is_finished = matches!(then, Then::Keep) && matrix.bias.is_none() && width == outputs;
        let sums = match sums.transpose()? {
            Some(sums) if is_finished => return Ok(sums),
            sums => sums,
        };
        let result = match then {
            Then::Logits => self.empty(Kind::Float, tokens, width)?,
            _ => self.stage.matrix(tokens, width)?,
        };
        let bias = Address::or_null(&matrix.bias);
        let epilogue = Epilogue { bias, ..epilogue_of(then, &result, outputs, width) };
        let arguments: &[&dyn Argument] = &[
            &Address::of(input),
            &Address::of(&matrix.weight),
            &(tokens as i32),
            &(depth as i32),
            &epilogue,
        ];
        match (products, sums) {
            (Some(products), Some(sums)) => self.finish(products, &sums, &epilogue)?,
            (Some(products), None) => {
                let kernel = if tokens <= 8 { &products.of_8 } else { &products.of_16 };
                kernel.launch(
                    self.stream,
                    [matrix_rows.div_ceil(16), 1, 1],
                    PRODUCT_WARPS * 32,
                    arguments,
                )?;
            }
            (None, _) => {
                let grid = [tokens.div_ceil(8), outputs.div_ceil(WARPS), 1];
                self.programs.plain_product.launch(self.stream, grid, THREADS, arguments)?;
            }
        }
        Ok(result)
    }

    fn attend(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        self.attend_to_pages(layer, &qkv, width)
    }

    fn recur(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        self.attend_linearly(layer, &qkv, width)
    }

    fn route(&self, logits: &Tensor) -> Result<Routes> {
        self.choose_experts(logits)
    }

    fn expert_product(
        &self,
        routes: &Routes,
        input: &Tensor,
        matrices: &Tensor,
        is_gated: bool,
        width: usize,
    ) -> Result<Tensor> {
        self.multiply_by_experts(routes, input, matrices, is_gated, width)
    }

    fn mix(
        &self,
        routes: &Routes,
        picks: &Tensor,
        shared: Option<&Tensor>,
        then: Then,
        width: usize,
    ) -> Result<Tensor> {
        self.mix_experts(routes, picks, shared, then, width)
    }

    fn last(&self, hidden: Tensor) -> Result<Tensor> {
        Ok(match self.prompt {
            Some(prompt) => hidden.f_narrow(0, prompt.size1()? - 1, 1)?,
            None => hidden,
        })
    }
}
