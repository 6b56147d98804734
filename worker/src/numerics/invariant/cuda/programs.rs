//! Compiles the kernels for one model's sizes, and looks them up.

use std::rc::Rc;

use crynux_protocol::description::{Activation, Description, Experts, Join, NormKind, Scores};
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::Kind;

use super::abi;
use super::attention_programs::{self, AttentionPrograms, with_attention};
use super::narrow;
use super::tiling::{self, Tiling};
use crate::collective::with_put;
use crate::error::Result;
use crate::kernels::{AMPERE, Build, Source, source};
use crate::numerics::invariant::common_blocks::CommonBlocks;
use crate::numerics::invariant::feed_forward::logit_factor;
use crate::numerics::invariant::linear_attention::L2_NORM_EPSILON;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Card;
use crate::sys::kernel::{Kernel, Module};

/// These three decide the order of sums, so changing one changes the bits.
pub const MATMUL_WARPS: usize = 16;
pub const NORM_THREADS: usize = MATMUL_WARPS * 32;
pub const TEAM: usize = 8;

const HEADERS: [Source; 10] = [
    source!("../kernels/", "sequence.cuh", abi::Sequence, abi::Batch),
    source!("../kernels/", "epilogue.cuh", abi::EpilogueArgs, abi::EpilogueKind),
    source!("../kernels/", "tensor_core.cuh"),
    source!("../kernels/", "norm.cuh", abi::NormArgs),
    source!("../kernels/", "matmul.cuh", abi::Schedule),
    source!("../kernels/", "tiled_matmul.cuh"),
    source!("../kernels/", "prefill_matmul.cuh"),
    source!("../kernels/", "picks.cuh"),
    source!("../kernels/", "expert_places.cuh", abi::ExpertPlaces),
    source!("../kernels/", "route.cuh", abi::Routes),
];
pub const SOURCES: [Source; 5] = [
    source!("../kernels/", "token.cu"),
    source!("../kernels/", "matmul.cu"),
    source!("../kernels/", "tiled_matmul.cu"),
    source!("../kernels/", "prefill_matmul.cu"),
    source!("../kernels/", "sample.cu"),
];
/// These compile only for a model that has them.
pub const EXPERTS: [Source; 1] = [source!("../kernels/", "experts.cu", abi::ExpertOperands)];
pub const LINEAR_ATTENTION: [Source; 1] =
    [source!("../kernels/", "linear_attention.cu", abi::LinearHeadLayout)];

pub struct Programs {
    pub embed: Kernel,
    pub norm: Kernel,
    pub fallback_matmul: Kernel,
    /// `None` for float32.
    pub matmuls: Option<Matmuls>,
    /// For each of the stage's layers that has attention over the cache.
    pub attention: LayerAttention,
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

pub fn build(model: &Description, kind: Kind, architecture: u32) -> Result<Build> {
    let common = CommonBlocks::of(model)?;
    let activation = match common.activation {
        Activation::Silu => "SILU",
        Activation::Gelu => "GELU",
        Activation::GeluNew | Activation::GeluTanh => "GELU_TANH",
        Activation::Relu => "RELU",
        Activation::ClampedSwiglu { .. } => "CLAMPED_SWIGLU",
    };
    let tiled_kernels = tiling::DENSE
        .map(|(name, tiling)| format!("KERNEL({name}, {})", tiling.fitted_to(architecture)));
    let mut build = with_put(Build::new(kind, &HEADERS))
        .needing(AMPERE)
        .define("HIDDEN", model.hidden)
        .define("VOCAB", model.vocab)
        .define("ACTIVATION", activation)
        .define("GATED", u8::from(common.is_gated))
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("MATMUL_WARPS", MATMUL_WARPS)
        .define("NARROW_STAGES", narrow::stages(architecture))
        .define("REGISTER_STAGES", narrow::register_stages(architecture))
        .define("REGISTER_STEPS_8", narrow::register_steps(model.hidden, 8))
        .define("REGISTER_STEPS_16", narrow::register_steps(model.hidden, 16))
        .define("TILED_KERNELS", tiled_kernels.join(" "))
        .define("NORM_THREADS", NORM_THREADS)
        .define("NORM_FROM_ONE", u8::from(model.norm.kind == NormKind::RmsFromOne))
        .define("RESULT_NORMS", u8::from(model.layers.iter().any(|it| it.has_result_norms)));
    if let Activation::ClampedSwiglu { alpha, limit } = common.activation {
        build = build.define_float("SWIGLU_ALPHA", alpha).define_float("SWIGLU_LIMIT", limit);
    }
    if let Some(scale) = model.embedding_scale {
        build = build.define_float("EMBEDDING_SCALE", scale);
    }
    if let Some(cap) = model.logit_cap {
        build = build.define_float("LOGIT_CAP", cap);
    }
    if let Some(experts) = &common.experts {
        build = with_experts(build, experts, model.hidden);
    }
    if let Some(linear) = common.linear {
        build = build
            .define("KEY_DIM", linear.key_dim)
            .define("VALUE_DIM", linear.value_dim)
            .define("VALUES_PER_KEY", linear.values_per_key())
            .define("TAPS", linear.taps)
            .define("TEAM", TEAM)
            .define_float("L2_NORM_EPSILON", L2_NORM_EPSILON.into());
    }
    Ok(build)
}

fn with_experts(build: Build, experts: &Experts, hidden: usize) -> Build {
    let (router, groups) = (&experts.router, experts.router.groups);
    build
        .define("EXPERTS", experts.count)
        .define("ACTIVE", experts.active)
        .define("SIGMOID_SCORES", u8::from(router.scores == Scores::Sigmoid))
        .define("CHOICE_BIAS", u8::from(router.has_choice_bias))
        .define("EXPERT_GROUPS", groups.map_or(1, |groups| groups.count))
        .define("ACTIVE_GROUPS", groups.map_or(1, |groups| groups.active))
        .define("RENORMALIZES", u8::from(router.has_normalized_weights()))
        .define("EXPERT_SCALES", u8::from(router.has_expert_scales))
        .define_float("LOGIT_FACTOR", logit_factor(router, hidden).into())
        .define_float("WEIGHT_FACTOR", router.factor)
        .define("SHARED_EXPERT", u8::from(adds_shared(experts)))
        .define("SHARED_GATE", u8::from(experts.join() == Some(Join::Gated)))
        .define("EXPERT_TILING", tiling::EXPERT)
        .define("BATCH_ROWS", BATCH_ROWS)
}

/// Whether the shared expert is a term of the picks' weighted sum.
pub fn adds_shared(experts: &Experts) -> bool {
    matches!(experts.join(), Some(Join::Added | Join::Gated))
}

impl Programs {
    pub fn load(card: Card, stage: &Stage) -> Result<Self> {
        let (Stage { model, common, .. }, kind) = (stage, stage.kind);
        let architecture = card.architecture()?;
        let build = build(model, kind, architecture)?;
        let ([token, matmul, tiled, prefill, sample], attention) =
            load_modules(card, stage, &build)?;
        let narrow_bytes = narrow::shared_bytes(narrow::stages(architecture));
        let experts = common.experts.map(|experts| {
            let is_packed =
                model.hidden.is_multiple_of(8) && experts.mlp.intermediate.is_multiple_of(8);
            ExpertKernels::load(
                card,
                &build,
                (kind != Kind::Float && is_packed).then_some(narrow_bytes),
            )
        });
        let linear = common.linear.map(|_| LinearAttentionKernels::load(card, &build));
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
        Ok(Self {
            embed: token.kernel("embed")?,
            norm: token.kernel("normalize")?,
            fallback_matmul: matmul.kernel("fallback_matmul")?,
            matmuls: matmuls.transpose()?,
            attention,
            experts: experts.transpose()?,
            linear: linear.transpose()?,
            sample: sample.kernel("sample")?,
        })
    }
}

type LayerAttention = Vec<Option<Rc<AttentionPrograms>>>;

/// Compiles [`SOURCES`] beside each kind of attention that the stage has.
fn load_modules(
    card: Card,
    stage: &Stage,
    common: &Build,
) -> Result<([Module; 5], LayerAttention)> {
    let (mut kinds, mut of_layers) = (Vec::<(Build, _)>::new(), Vec::new());
    for layer in &stage.model.layers[stage.shard.layers.clone()] {
        of_layers.push(layer.attention().map(|it| {
            let own =
                with_attention(common.clone(), (&stage.model, it), stage.kind, stage.paging.dtype);
            kinds.iter().position(|(known, _)| known.defines_the_same(&own)).unwrap_or_else(|| {
                kinds.push((own, it));
                kinds.len() - 1
            })
        }));
    }
    let others =
        kinds.iter().flat_map(|(build, _)| attention_programs::SOURCES.map(|it| (build, it)));
    let sources = Vec::from_iter(SOURCES.map(|it| (common, it)).into_iter().chain(others));
    let mut modules = Build::load_each(card, &sources)?.into_iter();
    let own = SOURCES.map(|_| modules.next().expect("there is a module for each source"));
    let others = modules.as_slice().chunks(attention_programs::SOURCES.len()).zip(&kinds);
    let programs = others.map(|(modules, (_, attention))| {
        AttentionPrograms::look_up(modules, attention, stage.kind).map(Rc::new)
    });
    let programs = programs.collect::<Result<Vec<_>>>()?;
    Ok((own, of_layers.into_iter().map(|kind| Some(programs[kind?].clone())).collect()))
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
