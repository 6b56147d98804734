//! Finds what only a matrix of integers has: its zero points, and the group of each column.

use crynux_protocol::description::Codes;
use crynux_protocol::weights::quantized::{Integers, Packing, Start, column_order};
use safetensors::Dtype;

use super::locate::CheckpointError;
use super::quantized::{StoredMatrix, WORD_BYTES, module_of, words};
use crate::models::quantization::{Container, Scheme};

impl StoredMatrix<'_> {
    pub(super) fn zero_points(
        &self,
        scheme: Scheme,
        block: [usize; 2],
    ) -> Result<Option<Integers>, CheckpointError> {
        let [down, across] = self.blocks(block);
        let packing = match (scheme.container, scheme.codes) {
            (_, Codes::E4m3 | Codes::E2m1) | (Container::Blocks, _) => return Ok(None),
            (Container::Awq, _) => Packing::Awq,
            (Container::Gptq { is_version_1 }, _) => {
                Packing::RowsTransposed { is_one_less: is_version_1 }
            }
            (Container::Bytes | Container::Packed, _) => {
                let name = format!("{}_zero_point", self.weight);
                if !scheme.has_zero_points && self.contents.get(&name)?.is_none() {
                    return Ok(None);
                }
                let stored = self.contents.require([name])?;
                let (dtype, down, packing) = match stored.info.dtype {
                    Dtype::I32 => (Dtype::I32, words(down, scheme), Packing::Rows),
                    _ => (Dtype::I8, down, Packing::Signed),
                };
                return self.integers(&stored, dtype, [down, across], packing).map(Some);
            }
        };
        let stored = self.contents.require([format!("{}.qzeros", module_of(self.weight))])?;
        self.integers(&stored, Dtype::I32, [across, words(down, scheme)], packing).map(Some)
    }

    /// Whether the first zero points differ from one another, as in some old checkpoints that are
    /// wrongly called symmetric. A rank checks that equal ones are all in the middle of the range.
    pub(super) fn first_differ(
        &self,
        zero_points: Integers,
        scheme: Scheme,
        block: [usize; 2],
    ) -> Result<bool, CheckpointError> {
        let (bits, [down, across]) = (scheme.codes.bits(), self.blocks(block));
        let (count, bits) = match zero_points.packing {
            Packing::Signed => (down * across, 8),
            // Its words hold rows of different groups in turn.
            Packing::Rows => (down.min(32 / bits), bits),
            _ => (down, bits),
        };
        let count = count.min(256);
        let bytes = self.contents.read(zero_points.start, (count * bits).div_ceil(8))?;
        let bit = |at: usize| bytes[at / 8] >> (at % 8) & 1;
        Ok((bits..count * bits).any(|at| bit(at) != bit(at % bits)))
    }

    /// `None` if the groups are in order.
    pub(super) fn group_indices(
        &self,
        scheme: Scheme,
        [_, group_size]: [usize; 2],
    ) -> Result<Option<Start>, CheckpointError> {
        let name = match scheme.container {
            Container::Gptq { .. } => format!("{}.g_idx", module_of(self.weight)),
            _ => format!("{}_g_idx", self.weight),
        };
        if !(scheme.is_permuted && group_size < self.depth) && self.contents.get(&name)?.is_none() {
            return Ok(None);
        }
        let stored = self.contents.require([name])?;
        let start = self.start(&stored, &[Dtype::I32], [1, self.depth])?;
        let indices = self.contents.read(start, self.depth * WORD_BYTES)?;
        // compressed-tensors leaves them at -1 where it did not reorder.
        if scheme.container == Container::Packed && indices.iter().all(|&byte| byte == u8::MAX) {
            return Ok(None);
        }
        let order = column_order(&indices, group_size)
            .map_err(|error| stored.mismatch(error.to_string()))?;
        Ok((!order.is_sorted()).then_some(start))
    }
}
