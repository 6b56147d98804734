//! Compiles the kernels for one model's sizes, and looks them up.

use crynux_protocol::description::{Activation, Description, NormKind, RopeScaling};
use crynux_protocol::plan::CacheDType;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::Kind;

use super::abi;
use super::attention::with_cache;
use super::narrow;
use super::tiling::{self, Tiling};
use crate::collective::with_put;
use crate::error::{Error, Result};
use crate::kernels::{AMPERE, Build, Source, source};
use crate::numerics::invariant::linear_attention::L2_NORM_EPSILON;
use crate::numerics::invariant::stage::ropes;
use crate::sys::cuda::Card;
use crate::sys::kernel::Kernel;

/// These four decide the order of sums, so changing one changes the bits.
pub const MATMUL_WARPS: usize = 16;
pub const NORM_THREADS: usize = MATMUL_WARPS * 32;
pub const SPLITS: usize = 32;
pub const TEAM: usize = 8;

const MAX_TENSOR_CORE_HEAD_DIM: usize = 256;

const HEADERS: [Source; 13] = [
    source!("../kernels/", "sequence.cuh", abi::Sequence, abi::Batch, abi::HeadLayout),
    source!("../kernels/", "fp8_cache.cuh"),
    source!("../kernels/", "page_tiles.cuh"),
    source!("../kernels/", "queries.cuh"),
    source!("../kernels/", "epilogue.cuh", abi::EpilogueArgs, abi::EpilogueKind),
    source!("../kernels/", "tensor_core.cuh"),
    source!("../kernels/", "norm.cuh", abi::NormArgs),
    source!("../kernels/", "rope.cuh", abi::RopeArgs),
    source!("../kernels/", "matmul.cuh", abi::Schedule),
    source!("../kernels/", "tiled_matmul.cuh"),
    source!("../kernels/", "prefill_matmul.cuh"),
    source!("../kernels/", "picks.cuh"),
    source!("../kernels/", "route.cuh", abi::Routes),
];
pub const SOURCES: [Source; 6] = [
    source!("../kernels/", "token.cu"),
    source!("../kernels/", "matmul.cu"),
    source!("../kernels/", "tiled_matmul.cu"),
    source!("../kernels/", "prefill_matmul.cu"),
    source!("../kernels/", "attention.cu"),
    source!("../kernels/", "sample.cu"),
];
/// These compile only for a model that has them.
pub const EXPERTS: [Source; 1] = [source!("../kernels/", "experts.cu", abi::ExpertOperands)];
pub const LINEAR_ATTENTION: [Source; 1] =
    [source!("../kernels/", "linear_attention.cu", abi::LinearHeadLayout)];

pub struct Programs {
    pub embed: Kernel,
    pub norm: Kernel,
    pub rope_and_cache: Kernel,
    pub gate_heads: Option<Kernel>,
    pub fallback_matmul: Kernel,
    /// `None` for float32.
    pub matmuls: Option<Matmuls>,
    pub attention: Attention,
    pub experts: Option<ExpertKernels>,
    pub linear: Option<LinearAttentionKernels>,
    pub sample: Kernel,
}

pub struct Matmuls {
    pub decode_8: Kernel,
    pub norm_8: Kernel,
    pub register_8: Kernel,
    pub register_16: Kernel,
    pub tiled: Vec<(Tiling, Kernel)>,
    pub prefill: Kernel,
    pub epilogue_by_8: Kernel,
    pub epilogue_by_1: Kernel,
}

#[expect(clippy::large_enum_variant, reason = "a model has only one")]
pub enum Attention {
    TensorCores { prefill: Kernel, decode: Kernel, decode_with_rope: Kernel, merge: Kernel },
    Fallback(Kernel),
}

pub struct ExpertKernels {
    pub route: Kernel,
    pub sort_picks: Kernel,
    pub fallback_matmul: Kernel,
    /// `None` for float32, and for depths that tensor cores cannot load.
    pub matmuls: Option<ExpertMatmuls>,
    pub combine_experts: Kernel,
}

pub struct ExpertMatmuls {
    pub decode_8: Kernel,
    pub tiled: Kernel,
    pub prefill: Kernel,
}

pub struct LinearAttentionKernels {
    pub causal_conv: Kernel,
    pub delta_rule: Kernel,
    pub apply_updates: Kernel,
    pub gated_norm: Kernel,
}

fn has_tensor_core_heads(model: &Description, kind: Kind) -> bool {
    kind != Kind::Float
        && model.head_dim.is_multiple_of(16)
        && model.head_dim <= MAX_TENSOR_CORE_HEAD_DIM
}

pub fn build(model: &Description, kind: Kind, architecture: u32) -> Build {
    let activation = match model.activation {
        Activation::Silu => "SILU",
        Activation::Gelu => "GELU",
        Activation::GeluNew | Activation::GeluTanh => "GELU_TANH",
        Activation::Relu => "RELU",
    };
    let pairs = model.rope().map_or(model.head_dim.div_ceil(2), |rope| rope.dimensions / 2);
    let has_axes = ropes(model).any(|rope| !rope.axes.is_empty());
    let may_be_long = ropes(model).any(|rope| matches!(rope.scaling, RopeScaling::Long { .. }));
    let tiled_kernels = tiling::DENSE
        .map(|(name, tiling)| format!("KERNEL({name}, {})", tiling.fitted_to(architecture)));
    let mut build = with_put(Build::new(kind, &HEADERS))
        .needing(AMPERE)
        .define("HIDDEN", model.hidden)
        .define("VOCAB", model.vocab)
        .define("HEAD_DIM", model.head_dim)
        .define("HEADS_PER_KV", model.heads_per_kv())
        .define("ACTIVATION", activation)
        .define("GATED", u8::from(model.gated_mlp))
        .define("TENSOR_CORE_HEADS", u8::from(has_tensor_core_heads(model, kind)))
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("MATMUL_WARPS", MATMUL_WARPS)
        .define("NARROW_STAGES", narrow::stages(architecture))
        .define("REGISTER_STAGES", narrow::register_stages(architecture))
        .define("REGISTER_STEPS_8", narrow::register_steps(model.hidden, 8))
        .define("REGISTER_STEPS_16", narrow::register_steps(model.hidden, 16))
        .define("TILED_KERNELS", tiled_kernels.join(" "))
        .define("NORM_THREADS", NORM_THREADS)
        .define("SPLITS", SPLITS)
        .define("NORM_FROM_ONE", u8::from(model.norm.kind == NormKind::RmsFromOne))
        .define("RESULT_NORMS", u8::from(model.result_norms))
        .define("GATED_ATTENTION", u8::from(model.gated_attention))
        .define("ROTARY_PAIRS", pairs)
        .define("ROPE_AXES", u8::from(has_axes))
        .define("LONG_ROPE", u8::from(may_be_long));
    if let Some(scale) = model.embedding_scale {
        build = build.define("EMBEDDING_SCALE", format!("{:e}f", scale as f32));
    }
    if let Some(experts) = model.experts {
        build = build
            .define("EXPERTS", experts.count)
            .define("ACTIVE", experts.active)
            .define("RENORMALIZES", u8::from(experts.renormalizes))
            .define("SHARED_EXPERT", u8::from(experts.has_shared))
            .define("EXPERT_TILING", tiling::EXPERT)
            .define("BATCH_ROWS", BATCH_ROWS);
    }
    if let Some(linear) = model.linear_attention {
        build = build
            .define("KEY_DIM", linear.key_dim)
            .define("VALUE_DIM", linear.value_dim)
            .define("VALUES_PER_KEY", linear.values_per_key())
            .define("TAPS", linear.taps)
            .define("TEAM", TEAM)
            .define("L2_NORM_EPSILON", format!("{L2_NORM_EPSILON:e}f"));
    }
    build
}

impl Programs {
    pub fn load(card: Card, model: &Description, kind: Kind, cache: CacheDType) -> Result<Self> {
        if ropes(model).zip(ropes(model).skip(1)).any(|(a, b)| a.dimensions != b.dimensions) {
            return Err(Error::configuration(
                "on a card, all layers must apply RoPE to the same number of dimensions",
            ));
        }
        let architecture = card.architecture()?;
        let build = with_cache(build(model, kind, architecture), cache);
        let [token, matmul, tiled, prefill, attention, sample] = build.load(card, SOURCES)?;
        let narrow_bytes = narrow::shared_bytes(narrow::stages(architecture));
        let experts = model.experts.map(|experts| {
            let is_packed =
                model.hidden.is_multiple_of(8) && experts.intermediate.is_multiple_of(8);
            ExpertKernels::load(
                card,
                &build,
                (kind != Kind::Float && is_packed).then_some(narrow_bytes),
            )
        });
        let linear = model.linear_attention.map(|_| LinearAttentionKernels::load(card, &build));
        let matmuls = (kind != Kind::Float).then(|| -> Result<_> {
            let tiled = tiling::DENSE.into_iter().map(|(name, tiling)| {
                let tiling = tiling.fitted_to(architecture);
                Ok((tiling, tiled.kernel(name)?.with_shared_memory(tiling.shared_bytes())?))
            });
            Ok(Matmuls {
                decode_8: matmul.kernel("decode_matmul_8")?.with_shared_memory(narrow_bytes)?,
                norm_8: matmul.kernel("norm_matmul_8")?.with_shared_memory(narrow_bytes)?,
                register_8: matmul.kernel("register_matmul_8")?.with_shared_memory(narrow_bytes)?,
                register_16: matmul
                    .kernel("register_matmul_16")?
                    .with_shared_memory(narrow_bytes)?,
                tiled: tiled.collect::<Result<_>>()?,
                prefill: prefill.kernel("prefill_matmul")?,
                epilogue_by_8: prefill.kernel("epilogue_by_8")?,
                epilogue_by_1: prefill.kernel("epilogue_by_1")?,
            })
        });
        let tiles = 2 * PAGE_TOKENS * (model.head_dim + 8) * kind.elt_size_in_bytes();
        Ok(Self {
            embed: token.kernel("embed")?,
            norm: token.kernel("normalize")?,
            rope_and_cache: token.kernel("rope_and_cache")?,
            gate_heads: model.gated_attention.then(|| token.kernel("gate_heads")).transpose()?,
            fallback_matmul: matmul.kernel("fallback_matmul")?,
            matmuls: matmuls.transpose()?,
            attention: match has_tensor_core_heads(model, kind) {
                true => Attention::TensorCores {
                    prefill: attention.kernel("prefill_attention")?.with_shared_memory(tiles)?,
                    decode: attention.kernel("decode_attention")?.with_shared_memory(tiles)?,
                    decode_with_rope: attention
                        .kernel("decode_attention_with_rope")?
                        .with_shared_memory(tiles)?,
                    merge: attention.kernel("merge_splits")?,
                },
                false => Attention::Fallback(attention.kernel("fallback_attention")?),
            },
            experts: experts.transpose()?,
            linear: linear.transpose()?,
            sample: sample.kernel("sample")?,
        })
    }
}

impl ExpertKernels {
    /// Without `narrow_bytes` of shared memory, the matmuls do not use tensor cores.
    fn load(card: Card, build: &Build, narrow_bytes: Option<usize>) -> Result<Self> {
        let [module] = build.load(card, EXPERTS)?;
        let matmuls = narrow_bytes.map(|narrow_bytes| -> Result<_> {
            Ok(ExpertMatmuls {
                decode_8: module
                    .kernel("expert_decode_matmul_8")?
                    .with_shared_memory(narrow_bytes)?,
                tiled: module
                    .kernel("expert_tiled_matmul")?
                    .with_shared_memory(tiling::EXPERT.shared_bytes())?,
                prefill: module.kernel("expert_prefill_matmul")?,
            })
        });
        Ok(Self {
            route: module.kernel("route")?,
            sort_picks: module.kernel("sort_picks")?,
            fallback_matmul: module.kernel("expert_fallback_matmul")?,
            matmuls: matmuls.transpose()?,
            combine_experts: module.kernel("combine_experts")?,
        })
    }
}

impl LinearAttentionKernels {
    fn load(card: Card, build: &Build) -> Result<Self> {
        let [module] = build.load(card, LINEAR_ATTENTION)?;
        Ok(Self {
            causal_conv: module.kernel("causal_conv")?,
            delta_rule: module.kernel("delta_rule")?,
            apply_updates: module.kernel("apply_updates")?,
            gated_norm: module.kernel("gated_norm")?,
        })
    }
}
