//! Random 16- and 32-bit weights for benchmarks, which are the same however the model is split.

use std::hash::{DefaultHasher, Hash, Hasher};

use crynux_protocol::description::{Description, Part};
use crynux_protocol::plan::Shard;
use tch::Tensor;

use crate::error::Result;

/// About how many weights of a tensor are drawn from one seed. They are whole rows.
const BLOCK_WEIGHTS: usize = 4 << 20;
const SPREAD: f64 = 0.02;
/// Random layers make all tokens' hidden states alike, and these then choose the same few experts.
/// So in a model with experts, embeddings outweigh what the layers add. A tied head would then only
/// repeat its input.
const ROUTED_EMBEDDING_SPREAD: f64 = 16.0;

/// Fills `matrix` with the shard's part of each block that it touches.
pub fn fill(
    model: Option<&Description>,
    Shard { tensor, rows, columns }: &Shard,
    matrix: &Tensor,
) -> Result<()> {
    let block_rows = (BLOCK_WEIGHTS / tensor.columns()).max(1);
    let is_norm = tensor.shape.len() == 1 && !tensor.id.bias;
    let is_routed = tensor.id.part == Part::Embedding
        && model.is_some_and(|model| model.has_experts() && !model.tied_head);
    let spread = if is_routed { ROUTED_EMBEDDING_SPREAD } else { SPREAD };
    for first in (rows.start - rows.start % block_rows..rows.end).step_by(block_rows) {
        let mut seed = DefaultHasher::new();
        (tensor.id, first).hash(&mut seed);
        tch::manual_seed(seed.finish() as i64);
        let shape = [block_rows.min(tensor.shape[0] - first), tensor.columns()].map(|it| it as i64);
        let mut block = Tensor::f_empty(shape, (matrix.kind(), matrix.device()))?;
        let _ = block.f_normal_(if is_norm { 1.0 } else { 0.0 }, spread)?;

        let (start, end) = (first.max(rows.start), rows.end.min(first + block_rows));
        let own_rows =
            |all: &Tensor, from| all.f_narrow(0, (start - from) as i64, (end - start) as i64);
        let own =
            own_rows(&block, first)?.f_narrow(1, columns.start as i64, columns.len() as i64)?;
        own_rows(matrix, rows.start)?.f_copy_(&own)?;
    }
    Ok(())
}
