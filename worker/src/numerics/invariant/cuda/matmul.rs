//! Chooses and launches the kernel of a matmul that belongs to no expert.

use tch::Tensor;

use super::abi::EpilogueArgs;
use super::kernels::{CudaKernels, THREADS, WARPS};
use super::narrow::{MAX_KEPT_BYTES, NARROW_TOKENS, Shape, fits_registers};
use super::programs::Matmuls;
use super::segments::Matmul;
use super::tiling::Tiling;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::Epilogue;
use crate::numerics::invariant::layer::{Linear, Params};
use crate::sys::host_memory::byte_size;
use crate::sys::kernel::{Address, Argument, Kernel};
use crate::weights::Segment;

/// A block of `norm_matmul_8` takes its tokens in turn, so more are quicker in a kernel of their own.
const MAX_NORMALIZED_TOKENS: usize = 2;

impl CudaKernels<'_> {
    pub(super) fn launch_matmul(
        &self,
        input: &Tensor,
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        let Linear { weight, bias } = matrix;
        let matmuls = self.programs.matmuls.as_ref().filter(|_| weight.depth().is_multiple_of(8));
        // A prompt's logits are those of one token, and are computed like a step's.
        let prefill =
            matmuls.filter(|_| self.prompt.is_some() && !matches!(epilogue, Epilogue::Logits));
        let (rows, is_prefill) = (input.size2()?.0 as usize, prefill.is_some());
        let matmul = Matmul {
            weight,
            bias: bias.as_ref(),
            experts: None,
            epilogue,
            rows,
            width,
            is_prefill,
        };
        self.by_segment(matmul, |segment, columns, args| match (segment, prefill) {
            (Segment::Dense(dense), Some(matmuls)) => {
                self.prefill_matmuls.multiply(&matmuls.prefill, input, dense, columns)
            }
            (Segment::Dense(dense), None) => self.dense_matmul(matmuls, input, dense, args),
            (Segment::Packed(packed), Some(matmuls)) => {
                self.packed_prefill_matmul(&matmuls.prefill, input, packed, columns)
            }
            (Segment::Packed(packed), None) => self.packed_decode_matmul(input, packed, args),
        })
    }

    /// One kernel does both for a few tokens and a dense matrix.
    pub(super) fn launch_norm_matmul(
        &self,
        (input, scale): (&Tensor, &Params),
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Option<(Tensor, Tensor)>> {
        let (Linear { weight, bias }, rows) = (matrix, input.size2()?.0 as usize);
        let fits = rows <= MAX_NORMALIZED_TOKENS && byte_size(input) <= MAX_KEPT_BYTES;
        let matmuls =
            self.programs.matmuls.as_ref().filter(|_| fits && weight.depth().is_multiple_of(8));
        let (Some(matmuls), [Segment::Dense(dense)]) = (matmuls, &weight.segments[..]) else {
            return Ok(None);
        };
        let normed = input.f_empty_like()?;
        let matmul = Matmul {
            weight,
            bias: bias.as_ref(),
            experts: None,
            epilogue,
            rows,
            width,
            is_prefill: false,
        };
        let result = self.by_segment(matmul, |_, _, args| {
            let launch = self.narrow.launch(&shape_of(dense, args)?, rows, byte_size(input));
            let (norm, schedule) = (self.norm_args(scale, &normed), &launch.schedule);
            let arguments: &[&dyn Argument] =
                &[&Address::of(input), &norm, &Address::of(dense), &(rows as i32), args, schedule];
            launch.queue(&matmuls.norm_8, self.stream, 1, arguments)
        })?;
        Ok(Some((result, normed)))
    }

    fn dense_matmul(
        &self,
        matmuls: Option<&Matmuls>,
        input: &Tensor,
        matrix: &Tensor,
        args: &EpilogueArgs,
    ) -> Result<()> {
        let ((tokens, depth), rows) = (input.size2()?, matrix.size2()?.0 as usize);
        let arguments: &[&dyn Argument] =
            &[&Address::of(input), &Address::of(matrix), &(tokens as i32), &(depth as i32), args];
        let tokens = tokens as usize;
        let kept = Some(byte_size(input)).filter(|&bytes| bytes <= MAX_KEPT_BYTES);
        let in_registers = match tokens <= NARROW_TOKENS {
            true => tokens > MAX_NORMALIZED_TOKENS && kept.is_none(),
            false => fits_registers(self.stage.model.hidden, tokens),
        };
        match matmuls {
            Some(Matmuls { register_8, register_16, .. }) if in_registers => {
                let launch = self.narrow.register_launch(&shape_of(matrix, args)?, tokens);
                let kernel = if tokens <= NARROW_TOKENS { register_8 } else { register_16 };
                launch.queue(kernel, self.stream, 1, &[arguments, &[&launch.schedule]].concat())
            }
            Some(matmuls) if tokens <= NARROW_TOKENS => {
                let launch =
                    self.narrow.launch(&shape_of(matrix, args)?, tokens, kept.unwrap_or(0));
                let keeps_input = i32::from(kept.is_some());
                let arguments = &[arguments, &[&launch.schedule, &keeps_input]].concat();
                launch.queue(&matmuls.decode_8, self.stream, 1, arguments)
            }
            Some(matmuls) => {
                let (tiling, kernel) = cheapest(&matmuls.tiled, tokens, rows)?;
                kernel.launch(self.stream, tiling.grid(tokens, rows), tiling.threads(), arguments)
            }
            None => {
                let grid = [tokens.div_ceil(8), (args.outputs as usize).div_ceil(WARPS), 1];
                self.programs.fallback_matmul.launch(self.stream, grid, THREADS, arguments)
            }
        }
    }
}

fn shape_of(matrix: &Tensor, args: &EpilogueArgs) -> Result<Shape> {
    let ((rows, depth), outputs) = (matrix.size2()?, args.outputs as usize);
    Ok(Shape { matrices: 1, halves: rows as usize / outputs, outputs, depth: depth as usize })
}

/// Leaves out tiles that would be half empty, which multiply their empty slots too.
fn cheapest(tiled: &[(Tiling, Kernel)], tokens: usize, rows: usize) -> Result<&(Tiling, Kernel)> {
    tiled
        .iter()
        .filter(|(tiling, _)| tiling.tokens < 2 * tokens)
        .min_by_key(|(tiling, _)| tiling.cost(tokens, rows))
        .ok_or_else(|| Error::fault(format!("no tiling suits a matmul of {tokens} tokens")))
}
