//! Reads the quantised matrices of safetensors files. The launcher has checked their tensors' shapes
//! and dtypes, and the values are checked here.

mod integers;
mod scales;

use crynux_protocol::description::{Format, Offset, RowFactor, Scale};
use crynux_protocol::weights::quantized::{QuantizedTensor, Start, column_order};

use self::integers::IntegerMatrix;
use self::scales::ScaleMatrix;
use crate::reader::{Files, Invalid, QuantizedRows, Reader};
use crate::row::Row;
use crate::tiles::load;

struct Matrix<'a> {
    tensor: &'a QuantizedTensor,
    codes: IntegerMatrix<'a>,
    scales: ScaleMatrix<'a>,
    zero_points: Option<IntegerMatrix<'a>>,
    global_scale: Option<f32>,
    /// For each of the format's groups, the column of blocks that it lies in.
    blocks_of_groups: Vec<usize>,
    order: Option<Vec<u32>>,
}

pub fn open<'a>(
    tensor: &'a QuantizedTensor,
    depth: usize,
    files: Files<'a>,
) -> Result<Reader<'a>, Invalid> {
    let QuantizedTensor { name, format, block, .. } = tensor;
    let invalid = |problem: &str| Invalid(format!("the quantised matrix {name} {problem}"));
    let from = |Start { file, offset }| &files[file][offset as usize..];
    let integers = |layout| IntegerMatrix::new(layout, format.codes.bits(), from(layout.start));
    let order = match tensor.group_indices {
        Some(start) => column_order(&from(start)[..depth * size_of::<i32>()], block[1])
            .map(Some)
            .map_err(|error| invalid(&format!("has a g_idx that {error}")))?,
        None => format.is_permuted.then(|| (0..depth as u32).collect()),
    };
    let groups = format.groups.iter().flat_map(|groups| (0..depth).step_by(groups.columns));
    let matrix = Matrix {
        tensor,
        codes: integers(tensor.codes),
        scales: ScaleMatrix { layout: tensor.scales, bytes: from(tensor.scales.start) },
        zero_points: tensor.zero_points.map(integers),
        global_scale: tensor
            .global_scale
            .map(|it| load(Scale::Float(it.dtype), &files[it.file][it.offset as usize..], 0)),
        blocks_of_groups: groups.map(|column| column / block[1]).collect(),
        order,
    };
    matrix.check(depth).map_err(invalid)?;
    Ok(Reader::Quantized(Box::new(matrix)))
}

impl Matrix<'_> {
    fn check(&self, depth: usize) -> Result<(), &'static str> {
        let QuantizedTensor { format, rows, block, .. } = self.tensor;
        let down = rows.start / block[0]..rows.end.div_ceil(block[0]);
        let across = depth.div_ceil(block[1]);
        if !self.scales.are_finite(&down, across) {
            return Err("has a scale that is not a finite number");
        }
        let divides = format.row_factor == Some(RowFactor::Divides);
        if self.global_scale.is_some_and(|scale| !scale.is_finite() || divides && scale == 0.0) {
            return Err("has a global scale that makes its weights infinite or NaN");
        }
        let zero_points = self.zero_points.as_ref();
        if !self.codes.fit(rows, depth) || zero_points.is_some_and(|all| !all.fit(&down, across)) {
            return Err("has an integer with more bits than the checkpoint's settings give it");
        }
        let is_symmetric = format.offset() == Offset::None;
        if is_symmetric && zero_points.is_some_and(|all| !all.are_middle(&down, across)) {
            return Err(
                "is symmetric according to the checkpoint's settings, but not to its zero points, \
                 so `sym`, `checkpoint_format` or `packing_format` is wrong",
            );
        }
        Ok(())
    }

    fn read_scales(&self, row: usize, into: &mut Row) {
        let down = row / self.tensor.block[0];
        self.scales.read(down, &self.blocks_of_groups, &mut into.scales);
        if let Some(all) = &self.zero_points {
            for (offset, &across) in into.offsets.iter_mut().zip(&self.blocks_of_groups) {
                *offset = all.zero_point(down, across).into();
            }
        }
        into.factor = self.global_scale.unwrap_or(1.0);
        if self.tensor.format.groups.is_none() {
            self.scales.read(down, &[0], std::slice::from_mut(&mut into.factor));
        }
    }
}

impl QuantizedRows for Matrix<'_> {
    fn format(&self) -> Format {
        self.tensor.format
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, row: usize, into: &mut Row) {
        self.read_many(row, std::slice::from_mut(into));
    }

    fn read_many(&self, first_row: usize, rows: &mut [Row]) {
        let (step, mut unsorted) = (self.tensor.row_step, Vec::new());
        let numbers = (self.tensor.rows.start + first_row * step..).step_by(step);
        let neighbours = if step == 1 { rows.len() } else { 1 };
        for (first, rows) in numbers.clone().zip(rows.chunks_mut(neighbours)) {
            self.codes.read_codes(first, rows);
        }
        for (number, row) in numbers.zip(rows) {
            if let Some(order) = &self.order {
                unsorted.clone_from(&row.codes);
                let codes = row.codes.iter_mut().zip(order);
                codes.for_each(|(code, &input)| *code = unsorted[input as usize]);
            }
            self.read_scales(number, row);
        }
    }
}
