//! Chooses and launches the kernel of a dense matmul.

use tch::{Kind, Tensor};

use super::abi::EpilogueArgs;
use super::kernels::{CudaKernels, THREADS, WARPS, epilogue_args};
use super::programs::MATMUL_WARPS;
use super::tiling::Tiling;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::Epilogue;
use crate::numerics::invariant::layer::Linear;
use crate::sys::kernel::{Address, Argument, Kernel};

/// A block of the narrow decode matmul, `matmul.cuh`, takes this many tokens and matrix rows.
pub const NARROW_TOKENS: usize = 8;
pub const NARROW_ROWS: usize = 16;

impl CudaKernels<'_> {
    pub(super) fn launch_matmul(
        &self,
        input: &Tensor,
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        let (tokens, depth) =
            input.size2().map(|(tokens, depth)| (tokens as usize, depth as usize))?;
        let matrix_rows = matrix.weight.rows();
        let weight = super::kernels::dense(&matrix.weight)?;
        let is_paired = matches!(epilogue, Epilogue::Activate) && self.stage.model.gated_mlp;
        let outputs = if is_paired { matrix_rows / 2 } else { matrix_rows };
        let matmuls = self.programs.matmuls.as_ref().filter(|_| depth.is_multiple_of(8));

        // A prompt's logits are those of one token, and are computed like a step's.
        let prefill =
            matmuls.filter(|_| self.prompt.is_some() && !matches!(epilogue, Epilogue::Logits));
        let sums =
            prefill.map(|matmuls| self.prefill_matmuls.multiply(&matmuls.prefill, input, weight));
        let is_finished =
            matches!(epilogue, Epilogue::Identity) && matrix.bias.is_none() && width == outputs;
        let sums = match sums.transpose()? {
            Some(sums) if is_finished => return Ok(sums),
            sums => sums,
        };
        let result = match epilogue {
            Epilogue::Logits => self.empty(Kind::Float, tokens, width)?,
            _ => self.stage.matrix(tokens, width)?,
        };
        let bias = Address::or_null(&matrix.bias);
        let args = EpilogueArgs { bias, ..epilogue_args(epilogue, &result, outputs, width) };
        let arguments: &[&dyn Argument] =
            &[&Address::of(input), &Address::of(weight), &(tokens as i32), &(depth as i32), &args];
        match (matmuls, sums) {
            (Some(matmuls), Some(sums)) => self.launch_epilogue(matmuls, &sums, &args)?,
            (Some(matmuls), None) if tokens <= NARROW_TOKENS => {
                let grid = [matrix_rows.div_ceil(NARROW_ROWS), 1, 1];
                matmuls.decode_8.launch(self.stream, grid, MATMUL_WARPS * 32, arguments)?;
            }
            (Some(matmuls), None) => {
                let (tiling, kernel) = cheapest(&matmuls.tiled, tokens, matrix_rows)?;
                let grid = tiling.grid(tokens, matrix_rows);
                kernel.launch(self.stream, grid, tiling.threads(), arguments)?;
            }
            (None, _) => {
                let grid = [tokens.div_ceil(8), outputs.div_ceil(WARPS), 1];
                self.programs.fallback_matmul.launch(self.stream, grid, THREADS, arguments)?;
            }
        }
        Ok(result)
    }
}

/// Leaves out tiles that would be half empty, which multiply their empty slots too.
fn cheapest(tiled: &[(Tiling, Kernel)], tokens: usize, rows: usize) -> Result<&(Tiling, Kernel)> {
    tiled
        .iter()
        .filter(|(tiling, _)| tiling.tokens < 2 * tokens)
        .min_by_key(|(tiling, _)| tiling.cost(tokens, rows))
        .ok_or_else(|| Error::fault(format!("no tiling suits a matmul of {tokens} tokens")))
}
