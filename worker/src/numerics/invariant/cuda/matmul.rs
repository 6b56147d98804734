//! Chooses and launches the kernel of a matmul that belongs to no expert.

use tch::Tensor;

use super::abi::EpilogueArgs;
use super::kernels::{CudaKernels, THREADS, WARPS};
use super::programs::{MATMUL_WARPS, Matmuls};
use super::segments::Matmul;
use super::tiling::Tiling;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::Epilogue;
use crate::numerics::invariant::layer::Linear;
use crate::sys::kernel::{Address, Argument, Kernel};
use crate::weights::Segment;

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
        let Linear { weight, bias } = matrix;
        let matmuls = self.programs.matmuls.as_ref().filter(|_| weight.depth().is_multiple_of(8));
        // A prompt's logits are those of one token, and are computed like a step's.
        let prefill =
            matmuls.filter(|_| self.prompt.is_some() && !matches!(epilogue, Epilogue::Logits));
        let (rows, is_prefill) = (input.size2()?.0 as usize, prefill.is_some());
        let matmul = Matmul { weight, bias: bias.as_ref(), epilogue, rows, width, is_prefill };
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
        match matmuls {
            Some(matmuls) if tokens <= NARROW_TOKENS => {
                let grid = [rows.div_ceil(NARROW_ROWS), 1, 1];
                matmuls.decode_8.launch(self.stream, grid, MATMUL_WARPS * 32, arguments)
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

/// Leaves out tiles that would be half empty, which multiply their empty slots too.
fn cheapest(tiled: &[(Tiling, Kernel)], tokens: usize, rows: usize) -> Result<&(Tiling, Kernel)> {
    tiled
        .iter()
        .filter(|(tiling, _)| tiling.tokens < 2 * tokens)
        .min_by_key(|(tiling, _)| tiling.cost(tokens, rows))
        .ok_or_else(|| Error::fault(format!("no tiling suits a matmul of {tokens} tokens")))
}
