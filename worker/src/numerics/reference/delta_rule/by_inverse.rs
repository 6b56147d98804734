//! The chunked form as transformers 5.14 has it: it inverts each chunk's system row by row.

use tch::{Kind, Tensor};

use super::{CHUNK, Qkv, Rates, scan};
use crate::error::Result;

/// `recurrent_state` is overwritten.
pub fn chunked(vectors: Qkv, rates: Rates, recurrent_state: &mut Tensor) -> Result<Tensor> {
    let length = vectors.keys.size4()?.2;
    let chunks = Chunks::new(vectors, rates)?;
    let reads = chunks.values.f_empty_like()?;
    scan(reads, length, recurrent_state, |index, carried, reads| chunks.pass(index, carried, reads))
}

/// Everything that does not depend on the state. Shapes start with `[rows, heads, chunks, CHUNK]`.
struct Chunks {
    queries: Tensor,
    keys: Tensor,
    /// What each position writes if the chunk starts with an empty state.
    values: Tensor,
    /// Reading the state at the chunk's start with these gives what it then need not write.
    decayed_keys: Tensor,
    /// These are summed from the chunk's start.
    log_decays: Tensor,
    /// What is left at each position of what an earlier one wrote.
    decay_mask: Tensor,
}

impl Chunks {
    fn new(vectors: Qkv, rates: Rates) -> Result<Self> {
        let padding = (-vectors.keys.size4()?.2).rem_euclid(CHUNK);
        let cut = |part: Tensor| {
            let sides = [0, 0, 0, padding];
            part.f_constant_pad_nd(&sides[2 * (4 - part.dim())..])?.f_unflatten(2, [-1, CHUNK])
        };
        let (queries, keys) = (cut(vectors.queries)?, cut(vectors.keys)?);
        let betas = cut(rates.betas)?.f_unsqueeze(4)?;
        let log_decays = cut(rates.log_decays)?.f_cumsum(3, None)?;
        let spans = log_decays.f_unsqueeze(4)?.f_sub(&log_decays.f_unsqueeze(3)?)?;
        let decay_mask = spans.f_tril(0)?.f_exp()?.f_tril(0)?;
        drop(spans);

        let scaled_keys = keys.f_mul(&betas)?;
        let mixing =
            invert_unit_lower(scaled_keys.f_matmul(&keys.f_transpose(3, 4)?)?.f_mul(&decay_mask)?)?;
        let values = mixing.f_matmul(&cut(vectors.values)?.f_mul(&betas)?)?;
        let decayed_keys =
            mixing.f_matmul(&scaled_keys.f_mul(&log_decays.f_exp()?.f_unsqueeze(4)?)?)?;
        Ok(Self { queries, keys, values, decayed_keys, log_decays, decay_mask })
    }

    /// Advances the state across one chunk, and fills in its positions' outputs.
    fn pass(&self, index: i64, recurrent_state: &Tensor, reads: &mut Tensor) -> Result<Tensor> {
        let own = |all: &Tensor| all.f_select(2, index);
        let (queries, keys, log_decays) =
            (own(&self.queries)?, own(&self.keys)?, own(&self.log_decays)?);
        let written =
            own(&self.values)?.f_sub(&own(&self.decayed_keys)?.f_matmul(recurrent_state)?)?;
        let overlaps =
            queries.f_matmul(&keys.f_transpose(2, 3)?)?.f_mul(&own(&self.decay_mask)?)?;
        let earlier =
            queries.f_mul(&log_decays.f_unsqueeze(3)?.f_exp()?)?.f_matmul(recurrent_state)?;
        reads.f_copy_(&earlier.f_add(&overlaps.f_matmul(&written)?)?)?;

        let total = log_decays.f_narrow(2, CHUNK - 1, 1)?;
        let keys_at_end = keys.f_mul(&total.f_sub(&log_decays)?.f_exp()?.f_unsqueeze(3)?)?;
        let kept = recurrent_state.f_mul(&total.f_unsqueeze(3)?.f_exp()?)?;
        Ok(kept.f_add(&keys_at_end.f_transpose(2, 3)?.f_matmul(&written)?)?)
    }
}

/// A position's correction depends on the earlier ones through `overlaps`. This inverts the
/// identity plus their strict lower triangle, by substitution from the top row down.
fn invert_unit_lower(overlaps: Tensor) -> Result<Tensor> {
    let device = overlaps.device();
    let not_earlier = Tensor::f_ones([CHUNK, CHUNK], (Kind::Bool, device))?.f_triu(0)?;
    let inverse = overlaps.f_masked_fill(&not_earlier, 0)?.f_neg()?;
    drop(overlaps);
    for done in 1..CHUNK {
        let mut target = inverse.f_select(3, done)?.f_narrow(3, 0, done)?;
        let row = target.f_contiguous()?;
        let above = inverse.f_narrow(3, 0, done)?.f_narrow(4, 0, done)?;
        let indirect = row.f_unsqueeze(4)?.f_mul(&above)?.f_sum_dim_intlist(3, false, None)?;
        target.f_copy_(&row.f_add(&indirect)?)?;
    }
    Ok(inverse.f_add(&Tensor::f_eye(CHUNK, (Kind::Float, device))?)?)
}
