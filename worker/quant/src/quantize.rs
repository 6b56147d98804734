//! Quantises 16-bit weights as they load. A row's result depends on that row alone.

use crynux_protocol::description::Offset;
use half::{bf16, f16};

use crate::row::Row;

/// Fills `row`, whose format is one of `Quantize::format`'s.
pub fn quantize(values: &[f32], row: &mut Row) {
    let columns = row.group_columns();
    if row.format.offset() == Offset::None {
        let groups = values.chunks(columns).zip(row.codes.chunks_mut(columns));
        for ((values, codes), scale) in groups.zip(&mut row.scales) {
            let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            *scale = bf16::from_f32(largest / 127.0).to_f32();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = ((value / *scale).round() as i8 as u8) ^ 0x80;
            }
        }
        return;
    }
    let block = row.format.layout(values.len()).columns;
    for (index, values) in values.chunks(block).enumerate() {
        let range = |values: &[f32]| {
            values.iter().fold((0f32, 0f32), |(low, high), &it| (low.min(it), high.max(it)))
        };
        let (low, high) = range(values);
        let multipliers = [(high - low) / 15.0 / 127.0, low / 127.0].map(f16::from_f32);
        row.multipliers[index] = multipliers;
        for (group, values) in (index * block / columns..).zip(values.chunks(columns)) {
            let (low, high) = range(values);
            row.scales[group] = f32::from(((high - low) / 15.0 / multipliers[0].to_f32()) as i8);
            row.offsets[group] = f32::from((low / multipliers[1].to_f32()).round() as i8);
            let scale = row.scales[group] * multipliers[0].to_f32();
            let minimum = row.offsets[group] * multipliers[1].to_f32();
            for (code, value) in row.codes[group * columns..].iter_mut().zip(values) {
                *code = (((value - minimum) / scale).round() as u8).min(15);
            }
        }
    }
}
