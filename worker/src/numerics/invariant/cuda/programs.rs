//! The kernels, compiled for one model's sizes.

use crynux_protocol::description::{Activation, Description};
use crynux_protocol::step::PAGE_TOKENS;
use tch::Kind;

use crate::error::Result;
use crate::numerics::compile::{Build, Source};
use crate::sys::cuda::Card;
use crate::sys::kernel::Kernel;

/// These three decide the order of sums, so changing one changes the bits.
pub const PRODUCT_WARPS: usize = 16;
pub const NORM_THREADS: usize = 256;
pub const SPLITS: usize = 32;

const WIDEST_TENSOR_CORE_HEAD: usize = 256;

macro_rules! sources {
    ($($name:literal),*) => {
        [$(Source { name: $name, text: include_str!(concat!("../kernels/", $name)) }),*]
    };
}

const HEADERS: [Source; 3] = sources!["sequence.cuh", "epilogue.cuh", "tensor_core.cuh"];
pub const SOURCES: [Source; 5] =
    sources!["token.cu", "product.cu", "prompt_product.cu", "attention.cu", "sample.cu"];

pub struct Programs {
    pub embed: Kernel,
    pub norm: Kernel,
    pub place_heads: Kernel,
    pub plain_product: Kernel,
    /// `None` for float32.
    pub products: Option<Products>,
    pub attention: Attention,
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
    Build::new(kind, &HEADERS)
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
}

impl Programs {
    pub fn load(card: Card, model: &Description, kind: Kind) -> Result<Self> {
        let [token, product, prompt, attention, sample] = build(model, kind).load(card, SOURCES)?;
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
            place_heads: token.kernel("place_heads")?,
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
            sample: sample.kernel("sample")?,
        })
    }
}
