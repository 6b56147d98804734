//! Finds the tensors of a quantised matrix, and checks them against the checkpoint's settings.

use crynux_protocol::description::{Codes, DType, Scale, TensorSpec};
use crynux_protocol::weights::Location;
use crynux_protocol::weights::quantized::{Integers, Packing, QuantizedTensor, Scales, Start};
use safetensors::Dtype;

use super::contents::{Contents, Stored};
use super::locate::CheckpointError;
use crate::models::families::TensorSource;
use crate::models::quantization::{ADVICE, Container, MX_GROUP, Quantization, Scheme};

const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::BF16];
pub(super) const WORD_BYTES: usize = 4;

/// The names under which a weight's codes may be stored, which include its own.
pub fn code_names(weight: &str) -> [String; 4] {
    [Container::Awq, Container::Packed, Container::Blocks, Container::Bytes]
        .map(|it| code_name(weight, it))
}

pub fn code_name(weight: &str, container: Container) -> String {
    match container {
        Container::Gptq { .. } | Container::Awq => format!("{}.qweight", module_of(weight)),
        Container::Packed => format!("{weight}_packed"),
        Container::Blocks => format!("{weight}_blocks"),
        Container::Bytes => weight.into(),
    }
}

pub(super) fn module_of(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

/// A matrix as it is stored, of which a tensor of the description is some rows.
pub struct StoredMatrix<'a> {
    pub(super) contents: &'a Contents,
    tensor: &'a TensorSpec,
    source: &'a TensorSource,
    /// The name that it would have if it were not quantised.
    pub(super) weight: &'a str,
    rows: usize,
    pub(super) depth: usize,
}

impl<'a> StoredMatrix<'a> {
    /// `None` for a tensor that is not a matrix.
    pub fn new(
        contents: &'a Contents,
        tensor: &'a TensorSpec,
        source: &'a TensorSource,
        is_transposed: bool,
    ) -> Option<Self> {
        let (rows, depth) = match (source.expert, &source.shape[..]) {
            (None, &[inputs, outputs]) if is_transposed => (outputs, inputs),
            (None, &[rows, depth]) | (Some(_), &[_, rows, depth]) => (rows, depth),
            _ => return None,
        };
        Some(Self { contents, tensor, source, weight: &source.name, rows, depth })
    }

    /// `None` if it is not quantised. The scheme that the settings give it is tried first. Any other
    /// of theirs will do too, since they may know the module by a name that we do not.
    pub fn find(
        &self,
        settings: &Quantization,
    ) -> Result<Option<QuantizedTensor>, CheckpointError> {
        let Some(codes) = self.contents.first_of(code_names(self.weight))? else { return Ok(None) };
        let is_float = codes.name == self.weight && codes.info.supported_dtype().is_some();
        if is_float
            && !(settings.is_declared && self.contents.first_of(self.scale_names())?.is_some())
        {
            return Ok(None);
        }
        if let Some(other) = self.sibling("pre_quant_scale")? {
            return Err(
                other.unusable(format!("scales the inputs, which is not supported; {ADVICE}"))
            );
        }
        let own = match settings.schemes() {
            [_] if !is_float => None,
            _ => settings.scheme_of(self.tensor.id.part, &[self.weight]),
        };
        if is_float && own.is_none() {
            return Ok(None);
        }
        let mut first_error = None;
        for scheme in own.iter().chain(settings.schemes()) {
            let name = code_name(self.weight, scheme.container);
            match (name == codes.name).then(|| self.read(&codes, *scheme)) {
                None => {}
                Some(Err(error @ CheckpointError::Mismatch { .. })) => {
                    first_error.get_or_insert(error);
                }
                Some(Err(error)) => return Err(first_error.unwrap_or(error)),
                Some(Ok(found)) => return Ok(Some(found)),
            }
        }
        let problem = "is not quantised in a way that the checkpoint's settings name";
        Err(first_error.unwrap_or_else(|| codes.mismatch(problem)))
    }

    fn read(&self, codes: &Stored, scheme: Scheme) -> Result<QuantizedTensor, CheckpointError> {
        let codes = self.codes(codes, scheme)?;
        let (scales, block) = self.scales(scheme, codes.packing == Packing::BytesTransposed)?;
        let zero_points = self.zero_points(scheme, block)?;
        let group_indices = self.group_indices(scheme, block)?;
        let global_scale = self.global_scale(scheme)?;
        self.check_recorded_shape()?;
        let has_zero_points = match zero_points {
            Some(all) => scheme.has_zero_points || self.first_differ(all, scheme, block)?,
            None => false,
        };
        let (scale, is_permuted) = (Some(scales.dtype), group_indices.is_some());
        let stored = Scheme { scale, has_zero_points, is_permuted, ..scheme };
        let format = stored.format(self.depth, DType::Float32);
        let TensorSource { first_row, row_step, .. } = *self.source;
        let own_rows = self.tensor.elements() as usize / self.depth;
        Ok(QuantizedTensor {
            name: module_of(self.weight).into(),
            format,
            rows: first_row..first_row + (own_rows - 1) * row_step + 1,
            row_step,
            codes,
            block,
            scales,
            zero_points,
            global_scale,
            group_indices,
        })
    }

    fn codes(&self, stored: &Stored, scheme: Scheme) -> Result<Integers, CheckpointError> {
        let (rows, depth, words) = (self.rows, self.depth, |count| words(count, scheme));
        let (dtype, shape, packing) = match (scheme.container, scheme.codes) {
            (Container::Blocks, _) => {
                let shape = [rows, depth.div_ceil(MX_GROUP), MX_GROUP / 2];
                let start = self.start(stored, &[Dtype::U8], shape)?;
                return Ok(Integers {
                    start,
                    packing: Packing::Columns,
                    stride: shape[1] * shape[2],
                });
            }
            (_, Codes::E4m3) if self.source.is_transposed(&stored.info.shape) => {
                (Dtype::F8_E4M3, [depth, rows], Packing::BytesTransposed)
            }
            (_, Codes::E2m1) => (Dtype::U8, [rows, depth.div_ceil(2)], Packing::Columns),
            (_, Codes::E4m3) => (Dtype::F8_E4M3, [rows, depth], Packing::Columns),
            (Container::Bytes, _) => (Dtype::I8, [rows, depth], Packing::Signed),
            (Container::Packed, _) => (Dtype::I32, [rows, words(depth)], Packing::Columns),
            (Container::Awq, _) => (Dtype::I32, [depth, words(rows)], Packing::Awq),
            (Container::Gptq { .. }, _) => {
                (Dtype::I32, [words(depth), rows], Packing::ColumnsTransposed)
            }
        };
        self.integers(stored, dtype, shape, packing)
    }

    fn scale_names(&self) -> [String; 3] {
        let (weight, module) = (self.weight, module_of(self.weight));
        // `weight_scale_inv` multiplies too, despite its name.
        [format!("{weight}_scale"), format!("{weight}_scale_inv"), format!("{module}.scales")]
    }

    /// The scales, and the block that each covers.
    fn scales(
        &self,
        scheme: Scheme,
        has_transposed_bytes: bool,
    ) -> Result<(Scales, [usize; 2]), CheckpointError> {
        let [scale, inverse, scales] = self.scale_names();
        let has_qweight = matches!(scheme.container, Container::Gptq { .. } | Container::Awq);
        let stored = match scheme.codes {
            _ if has_qweight => self.contents.require([scales])?,
            _ if scheme.container == Container::Blocks => {
                self.contents.require([format!("{scale}s")])?
            }
            Codes::E4m3 if scheme.block.is_some() => self.contents.require([inverse, scale])?,
            _ => self.contents.require([scale, inverse])?,
        };
        let is_single = !has_qweight && self.has_shape(&stored, [1, 1]);
        let whole = [if is_single { self.rows } else { 1 }, self.depth];
        let block = scheme.block.unwrap_or(whole);
        let [down, across] = self.blocks(block);
        let is_transposed = has_qweight || has_transposed_bytes;
        let (shape, strides) =
            if is_transposed { ([across, down], [1, down]) } else { ([down, across], [across, 1]) };
        let dtypes: &[_] = match scheme.scale {
            Some(Scale::E8m0) => &[Dtype::U8, Dtype::F8_E8M0],
            Some(Scale::E4m3) => &[Dtype::F8_E4M3],
            _ => &FLOATS,
        };
        let start = self.start(&stored, dtypes, shape)?;
        let dtype = stored.info.supported_dtype().map(Scale::Float).or(scheme.scale);
        let dtype = dtype.expect("only a scheme that says so has scales in bytes");
        Ok((Scales { start, dtype, strides }, block))
    }

    fn global_scale(&self, scheme: Scheme) -> Result<Option<Location>, CheckpointError> {
        let suffix = match (scheme.scale, scheme.container) {
            (Some(Scale::E4m3), Container::Packed) => "global_scale",
            (Some(Scale::E4m3), _) => "scale_2",
            _ => return Ok(None),
        };
        let stored = self.contents.require([format!("{}_{suffix}", self.weight)])?;
        let Start { file, offset } = self.start(&stored, &FLOATS, [1, 1])?;
        Ok(stored.info.supported_dtype().map(|dtype| Location { file, offset, dtype }))
    }

    fn check_recorded_shape(&self) -> Result<(), CheckpointError> {
        let Some(stored) = self.sibling("weight_shape")? else { return Ok(()) };
        let start = self.start(&stored, &[Dtype::I64, Dtype::I32], [1, 2])?;
        let size = stored.info.dtype.bitsize() / 8;
        let number =
            |bytes: &[u8]| bytes.iter().rfold(0, |all, &byte| all << 8 | usize::from(byte));
        let recorded =
            Vec::from_iter(self.contents.read(start, 2 * size)?.chunks(size).map(number));
        let expected = [self.rows, self.depth];
        match recorded == expected {
            true => Ok(()),
            false => Err(stored.mismatch(format!("holds {recorded:?}, not {expected:?}"))),
        }
    }

    fn sibling(&self, name: &str) -> Result<Option<Stored<'a>>, CheckpointError> {
        self.contents.get(&format!("{}.{name}", module_of(self.weight)))
    }

    pub(super) fn blocks(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        [self.rows.div_ceil(rows), self.depth.div_ceil(columns)]
    }

    pub(super) fn integers(
        &self,
        stored: &Stored,
        dtype: Dtype,
        shape: [usize; 2],
        packing: Packing,
    ) -> Result<Integers, CheckpointError> {
        let start = self.start(stored, &[dtype], shape)?;
        Ok(Integers { start, packing, stride: shape[1] * dtype.bitsize() / 8 })
    }

    fn stored_shape<const AXES: usize>(&self, shape: [usize; AXES]) -> Vec<usize> {
        self.source.expert.map(|_| self.source.shape[0]).into_iter().chain(shape).collect()
    }

    /// Quantisers disagree about axes of length 1.
    fn has_shape<const AXES: usize>(&self, stored: &Stored, shape: [usize; AXES]) -> bool {
        let is_long = |length: &&usize| **length != 1;
        stored.info.shape.iter().filter(is_long).eq(self.stored_shape(shape).iter().filter(is_long))
    }

    /// Checks a tensor, and finds this matrix's part of it.
    pub(super) fn start<const AXES: usize>(
        &self,
        stored: &Stored,
        dtypes: &[Dtype],
        shape: [usize; AXES],
    ) -> Result<Start, CheckpointError> {
        let (dtype, actual) = (stored.info.dtype, &stored.info.shape);
        if !dtypes.contains(&dtype) {
            let expected = Vec::from_iter(dtypes.iter().map(Dtype::to_string)).join(" or ");
            return Err(stored.mismatch(format!("is {dtype}, not {expected}")));
        }
        if !self.has_shape(stored, shape) {
            let expected = self.stored_shape(shape);
            return Err(stored.mismatch(format!("has the shape {actual:?}, not {expected:?}")));
        }
        let before = self.source.expert.unwrap_or(0) * shape.iter().product::<usize>();
        let offset = stored.info.offset + (before * dtype.bitsize() / 8) as u64;
        Ok(Start { file: stored.file, offset })
    }
}

/// How many 32-bit words hold `count` codes.
pub(super) fn words(count: usize, scheme: Scheme) -> usize {
    (count * scheme.codes.bits()).div_ceil(8 * WORD_BYTES)
}
