//! Launches the kernels of one pass.

use tch::{Kind, Tensor};

use super::abi::{self, Batch, Epilogue, Heads};
use super::programs::{Attention, NORM_THREADS, PRODUCT_WARPS, Products, Programs, SPLITS};
use super::prompt_product::PromptProducts;
use crate::error::Result;
use crate::numerics::invariant::backend::{Kernels, Then};
use crate::numerics::invariant::layer::Affine;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Argument};

/// For kernels in which each thread or warp works alone.
const THREADS: usize = 256;
const WARPS: usize = THREADS / 32;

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

    fn batch(&self) -> Batch {
        Batch { sequences: self.sequences, prompt: self.prompt.map_or(Address::NULL, Address::of) }
    }

    fn float_matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty(
            [rows as i64, columns as i64],
            (Kind::Float, self.stage.device.torch()),
        )?)
    }

    /// Applies the epilogue to a prompt's rounded sums.
    fn finish(&self, products: &Products, sums: &Tensor, epilogue: &Epilogue) -> Result<()> {
        let sizes = [epilogue.outputs as usize, epilogue.width as usize, self.stage.model.hidden];
        let in_eights =
            sizes.iter().all(|size| size.is_multiple_of(8)) && epilogue.residual.is_aligned(16);
        let (kernel, columns) =
            if in_eights { (&products.finish_by_8, 8) } else { (&products.finish_by_1, 1) };
        let grid = [self.tokens, sizes[0].div_ceil(THREADS * columns), 1];
        kernel.launch(self.stream, grid, THREADS, &[&Address::of(sums), epilogue])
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

pub fn unsupported() -> crate::error::Error {
    crate::error::Error::configuration("invariant numerics run this model on the CPU only")
}

impl Kernels for Pass<'_> {
    type Routes = ();

    fn add_norm(&self, _: &Tensor, _: &Tensor, _: &Affine) -> Result<Tensor> {
        Err(unsupported())
    }
    fn recur(&self, _: usize, _: Tensor, _: usize) -> Result<Tensor> {
        Err(unsupported())
    }
    fn route(&self, _: &Tensor) -> Result<()> {
        Err(unsupported())
    }
    fn expert_product(&self, _: &(), _: &Tensor, _: &Tensor, _: bool, _: usize) -> Result<Tensor> {
        Err(unsupported())
    }
    fn mix(&self, _: &(), _: &Tensor, _: Option<&Tensor>, _: Then, _: usize) -> Result<Tensor> {
        Err(unsupported())
    }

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

    fn product(&self, input: &Tensor, matrix: &Affine, then: Then, width: usize) -> Result<Tensor> {
        let (tokens, depth) =
            input.size2().map(|(tokens, depth)| (tokens as usize, depth as usize))?;
        let (then, residual) = match then {
            Then::Keep => (abi::Then::Keep, Address::NULL),
            Then::Activate => (abi::Then::Activate, Address::NULL),
            Then::AddTo { residual, first_column } => {
                (abi::Then::AddToResidual, Address::of_element(residual, first_column))
            }
            Then::Logits => (abi::Then::Logits, Address::NULL),
        };
        let matrix_rows = matrix.weight.size2()?.0 as usize;
        let is_paired = then == abi::Then::Activate && self.stage.model.gated_mlp;
        let outputs = if is_paired { matrix_rows / 2 } else { matrix_rows };
        let products = self.programs.products.as_ref().filter(|_| depth.is_multiple_of(8));

        // A prompt's logits are those of one token, and are computed like a step's.
        let of_prompt = products.filter(|_| self.prompt.is_some() && then != abi::Then::Logits);
        let sums = of_prompt
            .map(|products| self.prompt_products.multiply(&products.prompt, input, &matrix.weight));
        let sums = match sums.transpose()? {
            Some(sums) if then == abi::Then::Keep && matrix.bias.is_none() => return Ok(sums),
            sums => sums,
        };
        let result = match then {
            abi::Then::Logits => self.float_matrix(tokens, width)?,
            _ => self.stage.matrix(tokens, width)?,
        };
        let epilogue = Epilogue {
            bias: Address::or_null(&matrix.bias),
            residual,
            result: Address::of(&result),
            outputs: outputs as i32,
            width: width as i32,
            then,
        };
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
        self.place_heads(layer, &heads, &qkv)?;

        let attended = self.stage.matrix(self.tokens, width)?;
        let (batch, queries, result, width) =
            (self.batch(), Address::of(&qkv), Address::of(&attended), width as i32);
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
                    self.float_matrix(self.tokens * count * SPLITS, model.head_dim + 2)?;
                let partials = Address::of(&scratch);
                let grid = [kv_count * model.heads_per_kv().div_ceil(16), self.tokens, SPLITS];
                step.launch(self.stream, grid, 128, &[&batch, &heads, &queries, &partials])?;
                let arguments: &[&dyn Argument] = &[&batch, &heads, &partials, &result, &width];
                merge.launch(self.stream, [count, self.tokens, 1], model.head_dim, arguments)?;
            }
        }
        Ok(attended)
    }

    fn last(&self, hidden: Tensor) -> Result<Tensor> {
        Ok(match self.prompt {
            Some(prompt) => hidden.f_narrow(0, prompt.size1()? - 1, 1)?,
            None => hidden,
        })
    }
}
