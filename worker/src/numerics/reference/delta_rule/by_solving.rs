//! The chunked form as transformers 5.19 has it: it solves each chunk's triangular system, and
//! applies all decays before it passes the state along.

use tch::{Kind, Tensor};

use super::{CHUNK, Qkv, Rates, scan};
use crate::error::Result;

/// `recurrent_state` is overwritten.
pub fn chunked(vectors: Qkv, rates: Rates, recurrent_state: &mut Tensor) -> Result<Tensor> {
    let length = vectors.keys.size4()?.2;
    let chunks = Chunks::new(vectors, rates)?;
    let reads = Tensor::f_empty(chunks.values.size(), (Kind::Float, chunks.values.device()))?;
    scan(reads, length, recurrent_state, |index, carried, reads| chunks.pass(index, carried, reads))
}

/// Everything that does not depend on the state. Shapes start with `[rows, heads, chunks]`.
struct Chunks {
    /// These are decayed from the chunk's start.
    queries: Tensor,
    /// These are decayed to the chunk's end.
    keys: Tensor,
    /// What each position writes if the chunk starts with an empty state.
    values: Tensor,
    /// Reading the state at the chunk's start with these gives what it then need not write.
    decayed_keys: Tensor,
    /// How much each position reads of what an earlier one wrote.
    overlaps: Tensor,
    /// What is left of the state at the chunk's end.
    decays: Tensor,
}

impl Chunks {
    fn new(vectors: Qkv, rates: Rates) -> Result<Self> {
        let padding = (-vectors.keys.size4()?.2).rem_euclid(CHUNK);
        let pad =
            |part: Tensor| part.f_constant_pad_nd(&[0, 0, 0, padding][2 * (4 - part.dim())..]);
        let cut = |part: Tensor| part.f_unflatten(2, [-1, CHUNK]);
        let (keys, betas) = (pad(vectors.keys)?, pad(rates.betas)?.f_unsqueeze(3)?);
        let scaled_values = cut(pad(vectors.values)?.f_mul(&betas)?)?;
        let scaled_keys = cut(keys.f_mul(&betas)?)?;
        let (queries, keys) = (cut(pad(vectors.queries)?)?, cut(keys)?);

        let log_decays = cut(pad(rates.log_decays)?)?.f_cumsum(3, None)?;
        let later = Tensor::f_ones([CHUNK, CHUNK], (Kind::Bool, keys.device()))?.f_triu(1)?;
        let decay_mask = (log_decays.f_unsqueeze(4)?.f_sub(&log_decays.f_unsqueeze(3)?)?)
            .f_masked_fill(&later, f64::NEG_INFINITY)?
            .f_exp()?;
        let with_keys = |left: &Tensor| left.f_matmul(&keys.f_transpose(3, 4)?)?.f_mul(&decay_mask);
        let (system, overlaps) = (with_keys(&scaled_keys)?, with_keys(&queries)?);
        drop(decay_mask);

        let (upper, left, unit_diagonal) = (false, true, true);
        let solve =
            |sides: Tensor| system.f_linalg_solve_triangular(&sides, upper, left, unit_diagonal);
        let from_start = log_decays.f_exp()?.f_unsqueeze(4)?;
        let values = solve(scaled_values)?;
        let decayed_keys = solve(scaled_keys.f_mul(&from_start)?)?;
        drop((system, scaled_keys));

        let total = log_decays.f_narrow(3, CHUNK - 1, 1)?;
        Ok(Self {
            queries: queries.f_mul(&from_start)?,
            keys: keys.f_mul(&total.f_sub(&log_decays)?.f_exp()?.f_unsqueeze(4)?)?,
            values,
            decayed_keys,
            overlaps,
            decays: total.f_exp()?.f_unsqueeze(4)?,
        })
    }

    /// Advances the state across one chunk, and fills in its positions' outputs.
    fn pass(&self, index: i64, recurrent_state: &Tensor, reads: &mut Tensor) -> Result<Tensor> {
        let own = |all: &Tensor| all.f_select(2, index);
        let written =
            own(&self.values)?.f_sub(&own(&self.decayed_keys)?.f_matmul(recurrent_state)?)?;
        let earlier = own(&self.queries)?.f_matmul(recurrent_state)?;
        reads.f_copy_(&earlier.f_add(&own(&self.overlaps)?.f_matmul(&written)?)?)?;
        let kept = recurrent_state.f_mul(&own(&self.decays)?)?;
        Ok(kept.f_add(&own(&self.keys)?.f_transpose(2, 3)?.f_matmul(&written)?)?)
    }
}
