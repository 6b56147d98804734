//! Runs a matmul one segment of its matrix at a time, and applies its epilogue.

use tch::{Kind, Tensor};

use super::abi::EpilogueArgs;
use super::kernels::{CudaKernels, THREADS, epilogue_args};
use crate::collective::Put;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::Epilogue;
use crate::sys::kernel::Address;
use crate::weights::{Matrix, Segment};

pub struct Matmul<'a> {
    pub weight: &'a Matrix,
    pub bias: Option<&'a Tensor>,
    /// The expert of each row, if each has a matrix and a bias of its own.
    pub experts: Option<&'a Tensor>,
    pub epilogue: Epilogue<'a>,
    /// The result's rows and columns.
    pub rows: usize,
    pub width: usize,
    /// Whether its kernels are a prefill's, which only store their rounded sums.
    pub is_prefill: bool,
}

impl CudaKernels<'_> {
    /// `launch` gets each segment, the columns that it fills, and the epilogue that fills them.
    pub(super) fn by_segment(
        &self,
        matmul: Matmul,
        launch: impl Fn(&Segment, &Tensor, &EpilogueArgs) -> Result<()>,
    ) -> Result<Tensor> {
        let Matmul { weight, bias, experts, epilogue, rows, width, is_prefill } = matmul;
        let is_paired = matches!(epilogue, Epilogue::Activate) && self.stage.common.is_gated;
        let halves = if is_paired { 2 } else { 1 };
        let kind = if matches!(epilogue, Epilogue::Logits) { Kind::Float } else { self.stage.kind };
        let args_for = |columns: &Tensor, first: usize, epilogue, put: Put| -> Result<_> {
            let bias = bias.map_or(Address::NULL, |bias| Address::of_element(bias, first));
            let args = epilogue_args(epilogue, columns, columns.size2()?.1 as usize, width);
            let put = Put { first_column: first as i32, ..put };
            Ok(EpilogueArgs { bias, bias_stride: weight.rows() as i32, put, ..args })
        };

        let is_plain = matches!(epilogue, Epilogue::Identity) && bias.is_none();
        // A kernel cannot pair a gate with an `up` of another format.
        if !is_plain && (is_prefill || is_paired && weight.segments.len() > 1) {
            let plain =
                Matmul { bias: None, epilogue: Epilogue::Identity, width: weight.rows(), ..matmul };
            let sums = Self { sent_columns: None, ..*self }.by_segment(plain, launch)?;
            let result = self.empty(kind, rows, width)?;
            let columns = result.f_narrow(1, 0, (weight.rows() / halves) as i64)?;
            self.launch_epilogue(
                &sums,
                experts,
                &args_for(&columns, 0, epilogue, Put::default())?,
            )?;
            return Ok(result);
        }
        let result = self.empty(kind, rows, width)?;
        let put = self.put(&result);
        for (first, segment) in weight.placed_segments() {
            let columns = result.f_narrow(1, first as i64, (segment.rows() / halves) as i64)?;
            let epilogue = match epilogue {
                Epilogue::AddResidual { residual, first_column } => {
                    Epilogue::AddResidual { residual, first_column: first_column + first }
                }
                other => other,
            };
            launch(segment, &columns, &args_for(&columns, first, epilogue, put)?)?;
        }
        Ok(result)
    }

    fn launch_epilogue(
        &self,
        sums: &Tensor,
        experts: Option<&Tensor>,
        args: &EpilogueArgs,
    ) -> Result<()> {
        let matmuls = self.programs.matmuls.as_ref();
        let matmuls = matmuls.ok_or_else(|| Error::fault("float32 sums are never rounded"))?;
        let sizes = [args.outputs as usize, args.width as usize, self.stage.model.hidden];
        let in_eights =
            sizes.iter().all(|size| size.is_multiple_of(8)) && args.residual.is_aligned(16);
        let (kernel, columns) =
            if in_eights { (&matmuls.epilogue_by_8, 8) } else { (&matmuls.epilogue_by_1, 1) };
        let grid = [sums.size2()?.0 as usize, sizes[0].div_ceil(THREADS * columns), 1];
        let experts = experts.map_or(Address::NULL, Address::of);
        kernel.launch(self.stream, grid, THREADS, &[&Address::of(sums), &experts, args])
    }
}
