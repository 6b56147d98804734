//! Quantises a matrix as it is loaded, on its own device.

use crynux_protocol::description::{Bitsandbytes, FourBit, QuantType};
use tch::kind::FLOAT_CPU;
use tch::{Kind, Tensor};

use super::{Backend, Dispatch, FourBitLinear};
use crate::device::{Device, kind_of};
use crate::error::Result;
use crate::nn::WeightAndBias;
use crate::nn::linear::sections;
use crate::sys::bitsandbytes::{Blocks, CpuLibrary, CudaLibrary, QuantizedScales};

/// Keeps a block of zeros from being divided by zero.
const MIN_SCALE: f64 = 1e-38;

pub struct FourBitQuantizer {
    device: Device,
    backend: Backend,
    settings: FourBit,
    scale_table: Tensor,
}

impl FourBitQuantizer {
    pub fn new(device: Device, settings: FourBit) -> Result<Self> {
        let backend = match device {
            Device::Cuda { card, .. } => {
                let dispatch = Dispatch::new(card.architecture()?, card.multiprocessors()?)?;
                Backend::Cuda(CudaLibrary::get()?, dispatch)
            }
            Device::Cpu { .. } => Backend::Cpu(CpuLibrary::get()?),
        };
        let scale_table = scale_table()?.f_to_device(device.torch())?;
        Ok(Self { device, backend, settings, scale_table })
    }

    pub fn quantize(&self, WeightAndBias { weight, bias }: WeightAndBias) -> Result<FourBitLinear> {
        let (weights, settings) = (weight.f_tr()?.f_contiguous()?, self.settings);
        let (shape, compute_kind) = (weights.size2()?, kind_of(settings.compute_dtype));
        let bias = bias.map(|bias| bias.f_to_kind(compute_kind)).transpose()?;
        sections::fill(
            self.device,
            Bitsandbytes::FourBit(settings),
            shape,
            |matrix, scale_codes| {
                let quantized_scales = match settings.double_quant {
                    true => Some(self.quantize_twice(&weights, &matrix, scale_codes)?),
                    false => self.quantize_weights(&weights, &matrix).map(|()| None)?,
                };
                let (backend, shape) = (self.backend, shape.into());
                Ok(FourBitLinear { backend, settings, shape, matrix, quantized_scales, bias })
            },
        )
    }

    fn quantize_weights(&self, weights: &Tensor, into: &Blocks) -> Result<()> {
        let quant_type = self.settings.quant_type;
        match self.backend {
            Backend::Cuda(library, _) => library.quantize(quant_type, weights, into),
            Backend::Cpu(library) => round_to_nearest(&levels(library, quant_type)?, weights, into),
        }
    }

    /// Quantises the weights, and then their scales' distances from the mean scale.
    fn quantize_twice(
        &self,
        weights: &Tensor,
        matrix: &Blocks,
        codes: Tensor,
    ) -> Result<QuantizedScales> {
        let scales = Tensor::f_empty(codes.size(), (Kind::Float, codes.device()))?;
        let once = Blocks { codes: matrix.codes.shallow_clone(), scales };
        self.quantize_weights(weights, &once)?;
        let (offset, table) = (once.scales.f_mean(None)?, self.scale_table.shallow_clone());
        let distances = once.scales.f_sub(&offset)?;
        let into = Blocks { codes, scales: matrix.scales.shallow_clone() };
        match self.backend {
            Backend::Cuda(library, _) => library.quantize_scales(&table, &distances, &into)?,
            Backend::Cpu(library) => library.quantize_scales(&table, &distances, &into),
        }
        Ok(QuantizedScales { codes: into.codes, table, offset })
    }
}

/// The 256 values of a quantised scale, in order: 0, 1, and with either sign the centres of 1, 2, 4
/// and up to 64 equal parts of each decade from 10⁻⁷ to 1.
fn scale_table() -> Result<Tensor> {
    let mut values = vec![Tensor::f_from_slice(&[0f32, 1.0])?];
    for (decade, top) in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0].into_iter().enumerate() {
        let parts = 1 << decade;
        let edges = Tensor::f_linspace(0.1, 1.0, parts + 1, FLOAT_CPU)?;
        let centres = midpoints(&edges)?.f_mul_scalar(top)?;
        values.extend([centres.f_neg()?, centres]);
    }
    Ok(Tensor::f_cat(&values, 0)?.f_sort(0, false)?.0)
}

fn midpoints(values: &Tensor) -> Result<Tensor> {
    let gaps = values.size1()? - 1;
    Ok(values.f_narrow(0, 0, gaps)?.f_add(&values.f_narrow(0, 1, gaps)?)?.f_div_scalar(2.0)?)
}

/// What the library decodes each of the 16 codes to. A byte has its first code in its high half.
fn levels(library: &CpuLibrary, quant_type: QuantType) -> Result<Tensor> {
    let pairs: [u8; FourBit::BLOCK / 2] = std::array::from_fn(|at| (at % 8 * 0x22 + 1) as u8);
    let scales = Tensor::f_ones([1], FLOAT_CPU)?;
    let block = Tensor::f_empty([1, FourBit::BLOCK as i64], FLOAT_CPU)?;
    library.dequantize(
        quant_type,
        &Blocks { codes: Tensor::f_from_slice(&pairs)?, scales },
        &block,
    )?;
    Ok(block.f_get(0)?.f_narrow(0, 0, 16)?)
}

/// On the CPU, the package quantises with libtorch too.
fn round_to_nearest(levels: &Tensor, weights: &Tensor, into: &Blocks) -> Result<()> {
    let (count, block) = (weights.numel() as i64, FourBit::BLOCK as i64);
    let padding = (-count).rem_euclid(block);
    let flat = weights.f_view([-1])?.f_to_kind(Kind::Float)?.f_constant_pad_nd([0, padding])?;
    let blocks = flat.f_view([-1, block])?;
    let scales = blocks.f_abs()?.f_amax(1, true)?;
    let divisors = scales.f_clamp_min(MIN_SCALE)?;
    let units = blocks.f_mul(&divisors.f_reciprocal()?)?;
    if padding > 0 {
        // It divides a last block that is not full, which rounds differently.
        let last = |all: &Tensor| all.f_select(0, -1);
        last(&units)?.f_copy_(&last(&blocks)?.f_div(&last(&divisors)?)?)?;
    }
    let (sorted, order) = levels.f_sort(0, false)?;
    let nearest = units.f_view([-1])?.f_bucketize(&midpoints(&sorted)?, true, false)?;
    let codes = order.f_to_kind(Kind::Uint8)?.f_index_select(0, &nearest)?;
    let pairs = codes.f_view([-1, 2])?.f_narrow(0, 0, into.codes.size1()?)?;
    let bytes = pairs.f_select(1, 0)?.f_mul_scalar(16)?.f_add(&pairs.f_select(1, 1)?)?;
    into.codes.shallow_clone().f_copy_(&bytes)?;
    Ok(into.scales.shallow_clone().f_copy_(&scales.f_view([-1])?)?)
}
