//! The gated delta rule. A head's state is a matrix from keys to values. At each token it decays,
//! is corrected towards giving the token's value for its key, and is read with the query.

mod by_inverse;
mod by_solving;

use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use super::pass::Phase;
use crate::error::Result;

/// How many positions of a prompt are solved together.
const CHUNK: i64 = 64;
const L2_NORM_EPSILON: f64 = 1e-6;

/// Queries, keys and values in float32, each `[rows, heads, positions, width]`. The output has the
/// shape of the values.
pub struct Qkv {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

impl Qkv {
    /// The arguments have their positions before their heads.
    pub fn new(
        transformers: Transformers,
        phase: Phase,
        [queries, keys, values]: [Tensor; 3],
    ) -> Result<Self> {
        let root = (queries.size4()?.3 as f64).sqrt();
        let unit = |vectors| match transformers {
            Transformers::V5_14 => by_head(transformers, l2_normalize(vectors)?),
            Transformers::V5_19 => l2_normalize(by_head(transformers, vectors)?),
        };
        let queries = match (transformers, phase) {
            (Transformers::V5_19, Phase::Decode | Phase::Captured) => {
                unit(queries)?.f_div_scalar(root)?
            }
            _ => unit(queries)?.f_mul_scalar(1.0 / root)?,
        };
        Ok(Self { queries, keys: unit(keys)?, values: by_head(transformers, values)? })
    }
}

/// In float32, each `[rows, heads, positions]`.
pub struct Rates {
    /// How much of each correction is made.
    betas: Tensor,
    /// The logarithm of the factor by which each token decays the state.
    log_decays: Tensor,
}

impl Rates {
    /// The arguments have their positions before their heads.
    pub fn new(transformers: Transformers, betas: Tensor, log_decays: Tensor) -> Result<Self> {
        let betas = by_head(transformers, betas)?;
        Ok(Self { betas, log_decays: by_head(transformers, log_decays)? })
    }
}

/// The recurrent form, for one position.
pub fn recurrent(vectors: &Qkv, rates: &Rates, recurrent_state: &mut Tensor) -> Result<Tensor> {
    let column = |vectors: &Tensor| vectors.f_select(2, 0)?.f_unsqueeze(3);
    let read = |recurrent_state: &Tensor, by: &Tensor| {
        recurrent_state.f_mul(by)?.f_sum_dim_intlist(2, true, None)
    };
    let key = column(&vectors.keys)?;
    let _ = recurrent_state.f_mul_(&rates.log_decays.f_exp()?.f_unsqueeze(3)?)?;
    let error = vectors.values.f_sub(&read(recurrent_state, &key)?)?;
    let _ = recurrent_state.f_add_(&key.f_mul(&error.f_mul(&rates.betas.f_unsqueeze(3)?)?)?)?;
    Ok(read(recurrent_state, &column(&vectors.queries)?)?)
}

/// The chunked form, for a prompt. `recurrent_state` is overwritten.
pub fn chunked(
    transformers: Transformers,
    vectors: Qkv,
    rates: Rates,
    recurrent_state: &mut Tensor,
) -> Result<Tensor> {
    match transformers {
        Transformers::V5_14 => by_inverse::chunked(vectors, rates, recurrent_state),
        Transformers::V5_19 => by_solving::chunked(vectors, rates, recurrent_state),
    }
}

/// Carries the state through the chunks, and returns the first `length` positions of `reads`. `pass`
/// gets a chunk's index, the state before it and its part of `reads`, and returns the next state.
fn scan(
    reads: Tensor,
    length: i64,
    recurrent_state: &mut Tensor,
    pass: impl Fn(i64, &Tensor, &mut Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut carried = recurrent_state.f_zeros_like()?;
    for index in 0..reads.size()[2] {
        carried = pass(index, &carried, &mut reads.f_select(2, index)?)?;
    }
    recurrent_state.f_copy_(&carried)?;
    Ok(reads.f_flatten(2, 3)?.f_narrow(2, 0, length)?)
}

fn by_head(transformers: Transformers, part: Tensor) -> Result<Tensor> {
    let part = part.f_transpose(1, 2)?;
    // 5.19 copies only to convert, and the strides decide the order of later sums.
    if transformers == Transformers::V5_19 && part.kind() == Kind::Float {
        return Ok(part);
    }
    Ok(part.f_contiguous()?.f_to_kind(Kind::Float)?)
}

/// This computes in the dtype of `vectors`.
fn l2_normalize(vectors: Tensor) -> Result<Tensor> {
    let squares = vectors.f_mul(&vectors)?.f_sum_dim_intlist(-1, true, None)?;
    Ok(vectors.f_mul(&squares.f_add_scalar(L2_NORM_EPSILON)?.f_rsqrt()?)?)
}
