//! The gated delta rule. A head's memory is a matrix from keys to values. At each token it fades,
//! is corrected towards giving the token's value for its key, and is read with the query.

use tch::{Kind, Tensor};

use crate::error::Result;

/// How many positions of a prompt are solved together.
const CHUNK: i64 = 64;
const LENGTH_EPSILON: f64 = 1e-6;

/// Some tokens in float32, each `[rows, heads, positions, width]`. What is read has the shape of
/// the values.
pub struct Vectors {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

impl Vectors {
    /// The arguments have their positions before their heads.
    pub fn new([queries, keys, values]: [Tensor; 3]) -> Result<Self> {
        let scale = 1.0 / (queries.size4()?.3 as f64).sqrt();
        Ok(Self {
            queries: by_head(unit_length(queries)?)?.f_mul_scalar(scale)?,
            keys: by_head(unit_length(keys)?)?,
            values: by_head(values)?,
        })
    }
}

/// In float32, each `[rows, heads, positions]`.
pub struct Rates {
    /// How much of each correction is made.
    strengths: Tensor,
    /// The logarithm of what each token leaves of the memory.
    decays: Tensor,
}

impl Rates {
    /// The arguments have their positions before their heads.
    pub fn new(strengths: Tensor, decays: Tensor) -> Result<Self> {
        Ok(Self { strengths: by_head(strengths)?, decays: by_head(decays)? })
    }
}

/// For one position.
pub fn step(vectors: &Vectors, rates: &Rates, memory: &mut Tensor) -> Result<Tensor> {
    let column = |vectors: &Tensor| vectors.f_select(2, 0)?.f_unsqueeze(3);
    let read = |memory: &Tensor, by: &Tensor| memory.f_mul(by)?.f_sum_dim_intlist(2, true, None);
    let key = column(&vectors.keys)?;
    let _ = memory.f_mul_(&rates.decays.f_exp()?.f_unsqueeze(3)?)?;
    let error = vectors.values.f_sub(&read(memory, &key)?)?;
    let _ = memory.f_add_(&key.f_mul(&error.f_mul(&rates.strengths.f_unsqueeze(3)?)?)?)?;
    Ok(read(memory, &column(&vectors.queries)?)?)
}

/// For a prompt, chunk by chunk. `memory` is overwritten.
pub fn start(vectors: Vectors, rates: Rates, memory: &mut Tensor) -> Result<Tensor> {
    let length = vectors.keys.size4()?.2;
    let chunks = Chunks::new(vectors, rates)?;
    let reads = chunks.values.f_empty_like()?;
    let mut carried = memory.f_zeros_like()?;
    for index in 0..reads.size()[2] {
        carried = chunks.pass(index, &carried, &mut reads.f_select(2, index)?)?;
    }
    memory.f_copy_(&carried)?;
    Ok(reads.f_flatten(2, 3)?.f_narrow(2, 0, length)?)
}

/// All that does not depend on the memory. Shapes start with `[rows, heads, chunks, CHUNK]`.
struct Chunks {
    queries: Tensor,
    keys: Tensor,
    /// What each position writes if the chunk starts with an empty memory.
    values: Tensor,
    /// Reading the memory at the chunk's start with these gives what it then need not write.
    probes: Tensor,
    /// Summed from the chunk's start.
    decays: Tensor,
    /// What is left at each position of what an earlier one wrote.
    remains: Tensor,
}

impl Chunks {
    fn new(vectors: Vectors, rates: Rates) -> Result<Self> {
        let padding = (-vectors.keys.size4()?.2).rem_euclid(CHUNK);
        let cut = |part: Tensor| {
            let sides = [0, 0, 0, padding];
            part.f_constant_pad_nd(&sides[2 * (4 - part.dim())..])?.f_unflatten(2, [-1, CHUNK])
        };
        let (queries, keys) = (cut(vectors.queries)?, cut(vectors.keys)?);
        let strengths = cut(rates.strengths)?.f_unsqueeze(4)?;
        let decays = cut(rates.decays)?.f_cumsum(3, None)?;
        let spans = decays.f_unsqueeze(4)?.f_sub(&decays.f_unsqueeze(3)?)?;
        let remains = spans.f_tril(0)?.f_exp()?.f_tril(0)?;
        drop(spans);

        let strong_keys = keys.f_mul(&strengths)?;
        let mixing = untangle(strong_keys.f_matmul(&keys.f_transpose(3, 4)?)?.f_mul(&remains)?)?;
        let values = mixing.f_matmul(&cut(vectors.values)?.f_mul(&strengths)?)?;
        let probes = mixing.f_matmul(&strong_keys.f_mul(&decays.f_exp()?.f_unsqueeze(4)?)?)?;
        Ok(Self { queries, keys, values, probes, decays, remains })
    }

    /// Takes the memory across one chunk, and fills in what its positions read.
    fn pass(&self, index: i64, memory: &Tensor, reads: &mut Tensor) -> Result<Tensor> {
        let own = |all: &Tensor| all.f_select(2, index);
        let (queries, keys, decays) = (own(&self.queries)?, own(&self.keys)?, own(&self.decays)?);
        let written = own(&self.values)?.f_sub(&own(&self.probes)?.f_matmul(memory)?)?;
        let overlaps = queries.f_matmul(&keys.f_transpose(2, 3)?)?.f_mul(&own(&self.remains)?)?;
        let earlier = queries.f_mul(&decays.f_unsqueeze(3)?.f_exp()?)?.f_matmul(memory)?;
        reads.f_copy_(&earlier.f_add(&overlaps.f_matmul(&written)?)?)?;

        let total = decays.f_narrow(2, CHUNK - 1, 1)?;
        let faded_keys = keys.f_mul(&total.f_sub(&decays)?.f_exp()?.f_unsqueeze(3)?)?;
        let kept = memory.f_mul(&total.f_unsqueeze(3)?.f_exp()?)?;
        Ok(kept.f_add(&faded_keys.f_transpose(2, 3)?.f_matmul(&written)?)?)
    }
}

/// A position's correction depends on the earlier ones through `overlaps`. This inverts the
/// identity plus their strict lower triangle, by substitution from the top row down.
fn untangle(overlaps: Tensor) -> Result<Tensor> {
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

fn by_head(part: Tensor) -> Result<Tensor> {
    Ok(part.f_transpose(1, 2)?.f_contiguous()?.f_to_kind(Kind::Float)?)
}

/// In the model's dtype.
fn unit_length(vectors: Tensor) -> Result<Tensor> {
    let squares = vectors.f_mul(&vectors)?.f_sum_dim_intlist(-1, true, None)?;
    Ok(vectors.f_mul(&squares.f_add_scalar(LENGTH_EPSILON)?.f_rsqrt()?)?)
}
