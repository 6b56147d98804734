//! Our own kernels for the small operations between a card's matmuls.
//!
//! Each repeats libtorch's roundings and its order of summing. They are used only for sizes where
//! that order is known, and only once `fused_check` has seen them agree on this card.

use crynux_protocol::description::{Attention, Description, Layout, NormKind};
use tch::{Kind, Tensor};

use super::rope::CosSin;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::{Build, Source, kernel_struct, source};
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Kernel};

const SOURCE: Source = source!("kernels/", "fused.cu", RopeArgs);
const NORM_THREADS: usize = 512;
const THREADS: usize = 256;
/// A row must fit in shared memory.
const MAX_HIDDEN: usize = 16_384;
/// libtorch takes the mean of a head of this width in one warp, however many heads there are.
pub const NORMED_HEAD_DIM: usize = 128;

pub struct Fused {
    stream: Stream,
    epsilon: f32,
    /// The size of the heads, if [`Self::rotate_and_store`] supports them.
    pub head_dim: Option<usize>,
    add_and_normalize: Kernel,
    rotate_and_store: Kernel,
    silu_and_mul: Kernel,
}

kernel_struct! {
    struct RopeArgs {
        queries: Address,
        keys: Address,
        values: Address,
        query_scale: Address,
        key_scale: Address,
        cosines: Address,
        sines: Address,
        cache_info: Address,
        layer: i32,
        count: i32,
        kv_count: i32,
        epsilon: f32,
    }
}

pub struct Normalized {
    /// The residual stream, with the delta added.
    pub sum: Tensor,
    pub output: Tensor,
}

/// Whether a norm's scale is float32, and applies before any rounding.
pub fn has_wide_scale(norm: NormKind) -> bool {
    matches!(norm, NormKind::RmsWide | NormKind::RmsFromOne)
}

fn build(kind: Kind, norm: NormKind, hidden: usize, head_dim: usize) -> Build {
    Build::new(kind, &[])
        .define("HAS_WIDE_SCALE", u8::from(has_wide_scale(norm)))
        .define("HIDDEN", hidden)
        .define("HEAD_DIM", head_dim)
}

/// The size of the heads, if every layer's have one shape and take only a norm and one RoPE.
fn plain_head_dim(model: &Description) -> Option<usize> {
    let Attention { kv_heads, head_dim, .. } = *model.attentions().next()?;
    let is_plain = |it: &Attention| {
        (it.kv_heads, it.head_dim, it.rope) == (kv_heads, head_dim, Some(0))
            && !(it.is_gated || it.has_value_norm || it.values_share_projection)
    };
    let is_supported = model.norm.kind == NormKind::Rms
        && model.layout == Layout::Linear
        && model.attentions().all(is_plain)
        && model.ropes[0].dimensions == head_dim
        && head_dim.is_multiple_of(4);
    is_supported.then_some(head_dim)
}

/// How many threads libtorch spreads the mean of one of `count` float32 rows over. `None` where it
/// uses another algorithm.
pub fn mean_lanes(count: usize, width: usize) -> Option<usize> {
    let power_of_two_in = |number: usize| 1usize << number.ilog2();
    let rows_a_block = power_of_two_in(count).min(16);
    let lanes = power_of_two_in((width / 4).max(1)).min(NORM_THREADS / rows_a_block);
    let values_a_lane = width.div_ceil(lanes);
    let limit = if rows_a_block == 1 { 256 } else { 16 * rows_a_block };
    (width >= 128 && values_a_lane < limit).then_some(lanes)
}

impl Fused {
    /// `None` on the CPU, and for cards and models that these kernels were not written for.
    pub fn load(device: Device, model: &Description, kind: Kind) -> Result<Option<Self>> {
        let Device::Cuda { card, stream } = device else { return Ok(None) };
        let rows_fit = model.hidden <= MAX_HIDDEN && model.hidden.is_multiple_of(8);
        if kind == Kind::Float || model.norm.kind == NormKind::Layer || !rows_fit {
            return Ok(None);
        }
        let head_dim = plain_head_dim(model);
        let build = build(kind, model.norm.kind, model.hidden, head_dim.unwrap_or(NORMED_HEAD_DIM));
        if !build.runs_on(card)? {
            return Ok(None);
        }
        let [module] = build.load(card, [SOURCE])?;
        Ok(Some(Self {
            stream,
            epsilon: model.norm.epsilon as f32,
            head_dim,
            add_and_normalize: module.kernel("add_and_normalize")?,
            rotate_and_store: module.kernel("rotate_and_store")?,
            silu_and_mul: module.kernel("silu_and_mul")?,
        }))
    }

    /// Returns `None` where libtorch's order for this many rows is not the kernel's. `means` gets
    /// each row's mean square. All are contiguous, and a wide `scale` is float32.
    pub fn add_and_normalize(
        &self,
        residual: &Tensor,
        delta: &Option<Tensor>,
        scale: &Tensor,
        means: &Option<Tensor>,
    ) -> Result<Option<Normalized>> {
        let (count, width) = residual.size2()?;
        let Some(lanes) = mean_lanes(count as usize, width as usize) else { return Ok(None) };
        let sum = if delta.is_some() { residual.f_empty_like()? } else { residual.shallow_clone() };
        let output = residual.f_empty_like()?;
        let [residual, scale, sums, outputs] = [residual, scale, &sum, &output].map(Address::of);
        let [delta, means] = [delta, means].map(Address::or_null);
        let inverse_width = count as f32 / (count * width) as f32;
        self.add_and_normalize.launch(
            self.stream,
            [count as usize, 1, 1],
            NORM_THREADS,
            &[
                &residual,
                &delta,
                &scale,
                &sums,
                &outputs,
                &means,
                &(lanes as i32),
                &inverse_width,
                &self.epsilon,
            ],
        )?;
        Ok(Some(Normalized { sum, output }))
    }

    /// `qkv` are contiguous `[rows, positions, heads, head_dim]`. The queries are rotated in place,
    /// and the keys and values go where `cache_info` says. `scales` need heads of
    /// [`NORMED_HEAD_DIM`].
    pub fn rotate_and_store(
        &self,
        qkv: &[Tensor; 3],
        scales: Option<[&Tensor; 2]>,
        cos_sin: &CosSin,
        cache_info: &Tensor,
        layer: usize,
    ) -> Result<()> {
        assert!(self.head_dim.is_some_and(|it| scales.is_none() || it == NORMED_HEAD_DIM));
        let ((rows, positions, count, _), (_, _, kv_count, _)) = (qkv[0].size4()?, qkv[1].size4()?);
        let [queries, keys, values] = qkv.each_ref().map(Address::of);
        let [query_scale, key_scale] =
            scales.map_or([Address::NULL; 2], |scales| scales.map(Address::of));
        let heads = RopeArgs {
            queries,
            keys,
            values,
            query_scale,
            key_scale,
            cosines: Address::of(&cos_sin.cos),
            sines: Address::of(&cos_sin.sin),
            cache_info: Address::of(cache_info),
            layer: layer as i32,
            count: count as i32,
            kv_count: kv_count as i32,
            epsilon: self.epsilon,
        };
        let blocks = ((count + 2 * kv_count) as usize).div_ceil(THREADS / 32);
        self.rotate_and_store.launch(
            self.stream,
            [positions as usize, blocks, rows as usize],
            THREADS,
            &[&heads],
        )
    }

    /// Overwrites `gate`. Returns false, having done nothing, for a size that it cannot take.
    pub fn silu_and_mul(&self, gate: &mut Tensor, up: &Tensor) -> Result<bool> {
        let (Ok(fours), 0) = (i32::try_from(gate.numel() / 4), gate.numel() % 4) else {
            return Ok(false);
        };
        let grid = [(fours as usize).div_ceil(THREADS), 1, 1];
        self.silu_and_mul.launch(
            self.stream,
            grid,
            THREADS,
            &[&Address::of(gate), &Address::of(up), &fours],
        )?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::test_support::{WITH_TURING, assert_compiles, assert_kernels_exist};

    #[test]
    fn the_kernels_compile_for_every_card() {
        for (architecture, kind) in
            WITH_TURING.into_iter().zip([Kind::BFloat16, Kind::Half].into_iter().cycle())
        {
            for (norm, head_dim) in [(NormKind::Rms, 128), (NormKind::RmsFromOne, 256)] {
                let binary =
                    assert_compiles(&build(kind, norm, 5120, head_dim), SOURCE, architecture);
                assert_kernels_exist(include_str!("fused.rs"), &[binary]);
            }
        }
    }

    #[test]
    fn more_rows_get_fewer_lanes_until_a_row_needs_several_warps() {
        let lanes = [1, 3, 16, 512].map(|count| mean_lanes(count, 4096));
        assert_eq!(lanes, [512, 256, 32, 32].map(Some));
        assert_eq!((mean_lanes(1, 576), mean_lanes(1, 64)), (Some(128), None));
        assert_eq!((mean_lanes(1, 8192), mean_lanes(512, 8192)), (Some(512), None));
    }
}
