//! The kernels, compiled for one model's sizes.

use crynux_protocol::description::{Activation, Description, NormKind, RopeScaling};
use crynux_protocol::step::PAGE_TOKENS;
use tch::Kind;

use super::abi;
use crate::error::{Error, Result};
use crate::kernels::{Build, Source, source};
use crate::numerics::invariant::linear_attention::LENGTH_EPSILON;
use crate::numerics::invariant::stage::ropes;
use crate::sys::cuda::Card;
use crate::sys::kernel::Kernel;

/// These four decide the order of sums, so changing one changes the bits.
pub const PRODUCT_WARPS: usize = 16;
pub const NORM_THREADS: usize = 256;
pub const SPLITS: usize = 32;
pub const TEAM: usize = 8;

const WIDEST_TENSOR_CORE_HEAD: usize = 256;

const HEADERS: [Source; 5] = [
    source!("../kernels/", "sequence.cuh", abi::Sequence, abi::Batch, abi::Heads),
    source!("../kernels/", "epilogue.cuh", abi::Epilogue, abi::Then),
    source!("../kernels/", "tensor_core.cuh"),
    source!("../kernels/", "matmul.cuh"),
    source!("../kernels/", "prefill_matmul.cuh"),
];
pub const SOURCES: [Source; 5] = [
    source!("../kernels/", "token.cu"),
    source!("../kernels/", "matmul.cu"),
    source!("../kernels/", "prefill_matmul.cu"),
    source!("../kernels/", "attention.cu"),
    source!("../kernels/", "sample.cu"),
];
/// These compile only for a model that has them.
pub const EXPERTS: [Source; 1] = [source!("../kernels/", "experts.cu", abi::Operands)];
pub const LINEAR: [Source; 1] = [source!("../kernels/", "linear_attention.cu", abi::LinearHeads)];

pub struct Programs {
    pub embed: Kernel,
    pub norm: Kernel,
    pub add_norm: Option<Kernel>,
    pub place_heads: Kernel,
    pub gate_heads: Option<Kernel>,
    pub plain_product: Kernel,
    /// `None` for float32.
    pub products: Option<Products>,
    pub attention: Attention,
    pub experts: Option<ExpertKernels>,
    pub linear: Option<LinearKernels>,
    pub sample: Kernel,
}

pub struct Products {
    pub of_8: Kernel,
    pub of_16: Kernel,
    pub prompt: Kernel,
    pub finish_by_8: Kernel,
    pub finish_by_1: Kernel,
}

pub enum Attention {
    TensorCores { prompt: Kernel, step: Kernel, merge: Kernel },
    Plain(Kernel),
}

pub struct ExpertKernels {
    pub route: Kernel,
    pub sort_picks: Kernel,
    pub plain_product: Kernel,
    /// `None` for float32, and for depths that tensor cores cannot load.
    pub products: Option<ExpertProducts>,
    pub mix: Kernel,
}

pub struct ExpertProducts {
    pub of_8: Kernel,
    pub of_16: Kernel,
    pub prompt: Kernel,
}

pub struct LinearKernels {
    pub convolve: Kernel,
    pub delta_rule: Kernel,
    pub gated_norm: Kernel,
}

fn has_tensor_core_heads(model: &Description, kind: Kind) -> bool {
    kind != Kind::Float
        && model.head_dim.is_multiple_of(16)
        && model.head_dim <= WIDEST_TENSOR_CORE_HEAD
}

pub fn build(model: &Description, kind: Kind) -> Build {
    let activation = match model.activation {
        Activation::Silu => "SILU",
        Activation::Gelu => "GELU",
        Activation::GeluNew | Activation::GeluTanh => "GELU_TANH",
        Activation::Relu => "RELU",
    };
    let pairs = model.rope().map_or(model.head_dim.div_ceil(2), |rope| rope.dimensions / 2);
    let has_axes = ropes(model).any(|rope| !rope.axes.is_empty());
    let may_be_long = ropes(model).any(|rope| matches!(rope.scaling, RopeScaling::Long { .. }));
    let mut build = Build::new(kind, &HEADERS)
        .define("HIDDEN", model.hidden)
        .define("VOCAB", model.vocab)
        .define("HEAD_DIM", model.head_dim)
        .define("HEADS_PER_KV", model.heads_per_kv())
        .define("ACTIVATION", activation)
        .define("GATED", u8::from(model.gated_mlp))
        .define("TENSOR_CORE_HEADS", u8::from(has_tensor_core_heads(model, kind)))
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("PRODUCT_WARPS", PRODUCT_WARPS)
        .define("NORM_THREADS", NORM_THREADS)
        .define("SPLITS", SPLITS)
        .define("NORM_FROM_ONE", u8::from(model.norm.kind == NormKind::RmsFromOne))
        .define("RESULT_NORMS", u8::from(model.result_norms))
        .define("GATED_ATTENTION", u8::from(model.gated_attention))
        .define("TURNING_PAIRS", pairs)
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
            .define("SHARED_EXPERT", u8::from(experts.has_shared));
    }
    if let Some(linear) = model.linear_attention {
        build = build
            .define("KEY_DIM", linear.key_dim)
            .define("VALUE_DIM", linear.value_dim)
            .define("VALUES_PER_KEY", linear.values_per_key())
            .define("TAPS", linear.taps)
            .define("TEAM", TEAM)
            .define("LENGTH_EPSILON", format!("{LENGTH_EPSILON:e}f"));
    }
    build
}

impl Programs {
    pub fn load(card: Card, model: &Description, kind: Kind) -> Result<Self> {
        if ropes(model).zip(ropes(model).skip(1)).any(|(a, b)| a.dimensions != b.dimensions) {
            return Err(Error::configuration(
                "on a card, all layers must rotate as many dimensions",
            ));
        }
        let build = build(model, kind);
        let [token, product, prompt, attention, sample] = build.load(card, SOURCES)?;
        let experts = model.experts.map(|experts| {
            let is_packed =
                model.hidden.is_multiple_of(8) && experts.intermediate.is_multiple_of(8);
            ExpertKernels::load(card, &build, kind != Kind::Float && is_packed)
        });
        let linear = model.linear_attention.map(|_| LinearKernels::load(card, &build));
        let products = (kind != Kind::Float).then(|| -> Result<_> {
            Ok(Products {
                of_8: product.kernel("product_of_8")?,
                of_16: product.kernel("product_of_16")?,
                prompt: prompt.kernel("prompt_product")?,
                finish_by_8: prompt.kernel("finish_by_8")?,
                finish_by_1: prompt.kernel("finish_by_1")?,
            })
        });
        let tiles = 2 * PAGE_TOKENS * (model.head_dim + 8) * kind.elt_size_in_bytes();
        Ok(Self {
            embed: token.kernel("embed")?,
            norm: token.kernel("normalize")?,
            add_norm: model.result_norms.then(|| token.kernel("add_normalized")).transpose()?,
            place_heads: token.kernel("place_heads")?,
            gate_heads: model.gated_attention.then(|| token.kernel("gate_heads")).transpose()?,
            plain_product: product.kernel("plain_product")?,
            products: products.transpose()?,
            attention: match has_tensor_core_heads(model, kind) {
                true => Attention::TensorCores {
                    prompt: attention.kernel("attend_prompt")?.with_shared_memory(tiles)?,
                    step: attention.kernel("attend_step")?.with_shared_memory(tiles)?,
                    merge: attention.kernel("merge_splits")?,
                },
                false => Attention::Plain(attention.kernel("plain_attend")?),
            },
            experts: experts.transpose()?,
            linear: linear.transpose()?,
            sample: sample.kernel("sample")?,
        })
    }
}

impl ExpertKernels {
    fn load(card: Card, build: &Build, on_tensor_cores: bool) -> Result<Self> {
        let [module] = build.load(card, EXPERTS)?;
        let products = on_tensor_cores.then(|| -> Result<_> {
            Ok(ExpertProducts {
                of_8: module.kernel("expert_product_of_8")?,
                of_16: module.kernel("expert_product_of_16")?,
                prompt: module.kernel("expert_prompt_product")?,
            })
        });
        Ok(Self {
            route: module.kernel("route")?,
            sort_picks: module.kernel("sort_picks")?,
            plain_product: module.kernel("plain_expert_product")?,
            products: products.transpose()?,
            mix: module.kernel("mix")?,
        })
    }
}

impl LinearKernels {
    fn load(card: Card, build: &Build) -> Result<Self> {
        let [module] = build.load(card, LINEAR)?;
        Ok(Self {
            convolve: module.kernel("convolve")?,
            delta_rule: module.kernel("delta_rule")?,
            gated_norm: module.kernel("gated_norm")?,
        })
    }
}
