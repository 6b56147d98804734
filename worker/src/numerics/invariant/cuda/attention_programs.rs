//! Compiles the kernels of attention over the cache, once for each kind of layer.

use crynux_protocol::description::{Attention, Description, RopeScaling};
use crynux_protocol::plan::CacheDType;
use crynux_protocol::step::PAGE_TOKENS;
use tch::Kind;

use super::abi;
use crate::error::Result;
use crate::kernels::{Build, Source, source};
use crate::numerics::invariant::fp8_cache::EXPONENTS;
use crate::sys::kernel::{Kernel, Module};

/// It decides the order of sums, so changing it changes the bits.
pub const SPLITS: usize = 32;
/// A warp has registers for this many dimensions. A wider head is taken in two parts.
const MAX_PART_DIM: usize = 256;

const HEADERS: [Source; 5] = [
    source!("../kernels/", "heads.cuh", abi::HeadLayout),
    source!("../kernels/", "fp8_cache.cuh"),
    source!("../kernels/", "page_tiles.cuh"),
    source!("../kernels/", "queries.cuh"),
    source!("../kernels/", "rope.cuh", abi::RopeArgs),
];
pub const SOURCES: [Source; 2] =
    [source!("../kernels/", "heads.cu"), source!("../kernels/", "attention.cu")];

pub struct AttentionPrograms {
    pub rope_and_cache: Kernel,
    pub gate_heads: Option<Kernel>,
    pub attend: Attend,
}

#[expect(clippy::large_enum_variant, reason = "a model has only a few")]
pub enum Attend {
    TensorCores {
        parts: usize,
        prefill: Kernel,
        decode: Kernel,
        decode_with_rope: Kernel,
        merge: Kernel,
    },
    Fallback(Kernel),
}

/// In how many parts tensor cores take a head, if they can.
fn parts(attention: &Attention, kind: Kind) -> Option<usize> {
    let parts = attention.head_dim.div_ceil(MAX_PART_DIM);
    let fits = kind != Kind::Float && parts <= 2 && attention.head_dim.is_multiple_of(16 * parts);
    fits.then_some(parts)
}

/// Adds a layer's attention to the build of a model's other kernels.
pub fn with_attention(
    build: Build,
    (model, attention): (&Description, &Attention),
    kind: Kind,
    cache: CacheDType,
) -> Build {
    let rope = attention.rope.map(|index| &model.ropes[index]);
    let may_be_long = rope.is_some_and(|rope| matches!(rope.scaling, RopeScaling::Long { .. }));
    let pairs = rope.map_or(attention.head_dim.div_ceil(2), |rope| rope.dimensions / 2);
    let mut build = build
        .with_headers(&HEADERS)
        .define("HEAD_DIM", attention.head_dim)
        .define("HEADS_PER_KV", attention.heads_per_kv())
        .define("HEAD_PARTS", parts(attention, kind).unwrap_or(0))
        .define("SPLITS", SPLITS)
        .define("GATED_ATTENTION", u8::from(attention.is_gated))
        .define("VALUE_NORM", u8::from(attention.has_value_norm))
        .define("VALUES_SHARE_PROJECTION", u8::from(attention.values_share_projection))
        .define("SINKS", u8::from(attention.has_sinks))
        .define("WHOLE_PICTURES", u8::from(attention.sees_whole_pictures))
        .define("ROTARY_PAIRS", pairs)
        .define("ROPE_AXES", u8::from(model.ropes.iter().any(|rope| !rope.axes.is_empty())))
        .define("LONG_ROPE", u8::from(may_be_long));
    if let Some(scaling) = attention.query_scaling {
        build =
            build.define_float("QUERY_BETA", scaling.beta).define("QUERY_PERIOD", scaling.period);
    }
    match cache {
        CacheDType::Model => build,
        CacheDType::Fp8 => build
            .define("FP8_CACHE", 1)
            .define("MIN_SCALE_EXPONENT", EXPONENTS.start())
            .define("MAX_SCALE_EXPONENT", EXPONENTS.end()),
    }
}

impl AttentionPrograms {
    /// `modules` are those of [`SOURCES`].
    pub fn look_up(modules: &[Module], attention: &Attention, kind: Kind) -> Result<Self> {
        let (heads, module) = (&modules[0], &modules[1]);
        let attend = match parts(attention, kind) {
            Some(parts) => {
                let pitch = attention.head_dim / parts + 8;
                let tiles = 2 * PAGE_TOKENS * pitch * kind.elt_size_in_bytes();
                Attend::TensorCores {
                    parts,
                    prefill: module.kernel("prefill_attention")?.with_shared_memory(tiles)?,
                    decode: module.kernel("decode_attention")?.with_shared_memory(tiles)?,
                    decode_with_rope: module
                        .kernel("decode_attention_with_rope")?
                        .with_shared_memory(tiles)?,
                    merge: module.kernel("merge_splits")?,
                }
            }
            None => Attend::Fallback(module.kernel("fallback_attention")?),
        };
        Ok(Self {
            rope_and_cache: heads.kernel("rope_and_cache")?,
            gate_heads: attention.is_gated.then(|| heads.kernel("gate_heads")).transpose()?,
            attend,
        })
    }
}
